// Sorts the table of classes by the column whose heading has `aria-sort`.

const classTable = document.getElementById("classes");

function sortClasses() {
  const heading = classTable.querySelector("[aria-sort]");
  const sign = heading.ariaSort === "ascending" ? 1 : -1;
  const text = (row) => row.cells[heading.cellIndex].textContent;
  const byText = (a, b) => sign * text(a).localeCompare(text(b), undefined, { numeric: true });
  const byNumber = (a, b) => {
    const [first, second] = [a, b].map((row) => parseFloat(text(row)));
    return isNaN(first) - isNaN(second) || sign * (first - second) || 0; // gaps come last either way
  };
  const [body] = classTable.tBodies;
  body.append(...[...body.rows].sort(heading.classList.contains("n") ? byNumber : byText));
}

classTable.tHead.addEventListener("click", ({ target }) => {
  const heading = target.closest("th");
  const order = heading.ariaSort === "ascending" ? "descending" : "ascending";
  classTable.querySelector("[aria-sort]").removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  sortClasses();
});
