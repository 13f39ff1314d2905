// Draws an image's labels beside its detections, at any threshold and for any class.

// A caption lies within the image, and moves down past those that `taken` holds already.
// That of a small object starts below it, which would otherwise be hidden.
function lettered(caption, [left, top, , bottom], image, taken) {
  const size = image.size[0] / 28;
  const width = 0.6 * size * caption.length;
  const x = Math.max(0, Math.min(left + size / 5, image.size[0] - width));
  let y = Math.min((bottom - top < 3 * size ? bottom : top) + size, image.size[1]);
  while (taken.some((each) => Math.abs(each.y - y) < size && x < each.x + each.width && each.x < x + width)) y += size / 2;
  taken.push({ x, y, width });
  return svg("text", { x, y, "font-size": size }, caption);
}

// Without `taken`, the places of the other captions, it gets none.
function shape(object, kind, image, taken) {
  const [x0, y0, x1, y1] = object.box;
  const caption = [data.classes[object.class], object.score?.toFixed(2)].join(" ").trim();
  const outline = svg("path", { class: "shape", d: object.path || `M${x0} ${y0}H${x1}V${y1}H${x0}Z` });
  const group = svg("g", { class: kind, color: data.colours[object.class], "pointer-events": "all" });
  group.append(svg("title", {}, caption), outline);
  if (taken) group.append(lettered(caption, object.box, image, taken));
  return group;
}

// The picture shows that window of its image, in whose pixels the layers are drawn.
function panel(label, href, [x, y, right, bottom], ...layers) {
  const [width, height] = [right - x, bottom - y];
  const picture = svg("image", { href, x, y, width, height, preserveAspectRatio: "none" });
  return svg("svg", { viewBox: `${x} ${y} ${width} ${height}`, "aria-label": label }, picture, ...layers);
}

function card(image) {
  const layers = [svg("g", { class: "truth" }), svg("g", { class: "detections" })];
  const panels = ["labels", "detections"].map((label, side) => panel(label, image.picture, [0, 0, ...image.size], layers[side]));
  const caption = html("figcaption");
  const button = Object.assign(html("button", ...panels), { className: "enlarge", ariaLabel: `Enlarge ${image.name}` });
  return { image, layers, caption, figure: html("figure", button, caption) };
}

// Fainter where wrong detections pile up, or they would hide the picture.
function fillOpacity(wrong, { size: [width, height] }) {
  const area = wrong.reduce((sum, { box: [x0, y0, x1, y1] }) => sum + (x1 - x0) * (y1 - y0), 0);
  return 0.18 / Math.max(1, area / (width * height));
}

// Returns the number of mistakes.
function redraw({ image, layers, caption }, lowest, chosen) {
  const isChosen = (object) => chosen === null || object.class === chosen;
  const isMissed = (object) => !object.crowd && object.foundAt < lowest;
  const truth = image.truth.filter(isChosen);
  const detections = image.detections.filter((each) => isChosen(each) && each.score >= lowest);
  const missed = truth.filter(isMissed).length;
  const wrong = detections.filter((each) => each.wrong).length;
  // On a busy image only the mistakes are captioned; pointing at any shape names it.
  const drawn = (objects, isMistake, taken = []) =>
    objects.map((each) => {
      const kind = each.crowd ? "crowd" : isMistake(each) ? "mistake" : "";
      const isCaptioned = objects.length <= 8 || (isMistake(each) && objects.length <= 30);
      return shape(each, kind, image, isCaptioned && taken);
    });
  layers[1].style.setProperty("--fill", fillOpacity(detections.filter((each) => each.wrong), image));
  layers[0].replaceChildren(...drawn(truth, isMissed));
  layers[1].replaceChildren(...drawn(detections, (each) => each.wrong));
  caption.textContent = `${image.name}: ${missed} missed, ${wrong} wrong`;
  return missed + wrong;
}
