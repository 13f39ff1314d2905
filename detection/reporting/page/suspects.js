// Draws each likely labelling mistake among the labels around it, and offers their list as a file.

document.querySelectorAll(".crops .enlarge").forEach((button, index) => {
  const crop = data.crops[index];
  const scene = data.scenes[crop.scene];
  const [x0, y0, x1, y1] = crop.window;
  const near = scene.truth.filter(({ box }) => box[0] < x1 && box[2] > x0 && box[1] < y1 && box[3] > y0);
  const drawn = (labels) => [...labels.map((each) => shape(each, each.crowd ? "crowd" : "label", scene)), shape(crop, "mistake", scene)];
  button.append(
    panel("close up", crop.picture, crop.window, ...drawn(near)),
    panel("whole image", scene.picture, [0, 0, ...scene.size], ...drawn(scene.truth.length > 100 ? near : scene.truth)),
  );
});

// The mark at the file's start tells spreadsheets that it is UTF-8.
const listing = new Blob(["\ufeff", data.suspects], { type: "text/csv" });
document.getElementById("download")?.setAttribute("href", URL.createObjectURL(listing));
