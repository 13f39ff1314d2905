// Offers the likely labelling mistakes as a file. The mark at its start tells spreadsheets that it is UTF-8.

const listing = new Blob(["\ufeff", data.suspects], { type: "text/csv" });
document.getElementById("download")?.setAttribute("href", URL.createObjectURL(listing));
