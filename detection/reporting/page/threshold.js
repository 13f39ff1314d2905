// Makes the figures, the curves, the table of classes and the gallery follow the controls.

const threshold = document.getElementById("threshold");
const filter = document.getElementById("class-filter");
const wanted = document.getElementById("wanted");
const useWanted = document.getElementById("use-wanted");
const controls = [threshold, filter, wanted];
const curves = charts.get(document.querySelector("#curves .chart"));

const ratio = (part, whole) => (whole ? part / whole : null);
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);

// The figures of one class, or of all if it is null, from a score of `hundredths` / 100.
function figures(chosen, hundredths) {
  const total = (rows, count) => (chosen === null ? rows : [rows[chosen]]).reduce((sum, row) => sum + count(row), 0);
  const right = total(data.tally.right, (row) => row[hundredths - 1]);
  const detections = total(data.tally.detections, (row) => row[hundredths - 1]);
  const objects = total(data.tally.objects, (count) => count);
  const [precision, recall] = [ratio(right, detections), ratio(right, objects)];
  return { score: hundredths / 100, right, detections, objects, precision, recall, F1: ratio(2 * right, detections + objects) };
}

function answerWanted(all) {
  const share = wanted.valueAsNumber / (wanted.valueAsNumber > 1 ? 100 : 1); // 95 and 0.95 are the same
  const enough = all.find((each) => each.detections && each.right >= share * each.detections - 1e-9);
  const best = Math.max(...all.map((each) => each.precision ?? 0));
  let answer = `no score gives it; the best is ${percent(best)}.`;
  if (enough) answer = `a score of ${enough.score.toFixed(2)}, with a recall of ${percent(enough.recall)}.`;
  document.getElementById("wanted-answer").value = wanted.value === "" ? "" : answer;
  document.getElementById("wanted-unit").hidden = wanted.valueAsNumber <= 1;
  useWanted.hidden = !enough;
  useWanted.value = enough?.score;
}

const cards = data.images.map(card);

function showGallery(lowest, chosen) {
  const counted = cards.map((each) => ({ figure: each.figure, mistakes: redraw(each, lowest, chosen) }));
  const faulty = counted.filter((each) => each.mistakes).sort((a, b) => b.mistakes - a.mistakes);
  document.getElementById("gallery").replaceChildren(...faulty.map((each) => each.figure));
  document.getElementById("no-mistakes").hidden = faulty.length > 0;
}

// A reader who is among the worst images stays there, however few of them are left.
function updateInView({ target }) {
  const [section, bar] = ["worst", "controls"].map((id) => document.getElementById(id));
  const wasWithin = section.getBoundingClientRect().top < bar.offsetHeight;
  update();
  const { top, bottom } = section.getBoundingClientRect();
  if (wasWithin && (target === filter || bottom < innerHeight / 2)) scrollBy(0, top - bar.offsetHeight);
}

function update() {
  const hundredths = Math.round(100 * threshold.value);
  const chosen = filter.value === "" ? null : Number(filter.value);
  const all = Array.from({ length: 99 }, (_, index) => figures(chosen, index + 1));
  const now = all[hundredths - 1];
  document.getElementById("threshold-value").value = now.score.toFixed(2);
  document.getElementById("at-threshold").replaceChildren(
    ...["precision ", html("b", percent(now.precision)), ` (${now.right} of ${now.detections}), `],
    ...["recall ", html("b", percent(now.recall)), ` (${now.right} of ${now.objects})`],
  );
  const line = (name) => [name, all.map((each) => [each.score, each[name]])];
  curves.draw(Object.fromEntries(["precision", "recall", "F1"].map(line)));
  curves.restAt(now.score);
  answerWanted(all);
  for (const row of classTable.tBodies[0].rows) {
    const own = figures(Number(row.dataset.class), hundredths);
    for (const name of ["precision", "recall"]) row.querySelector(`.${name}`).textContent = percent(own[name]);
  }
  sortClasses();
  showGallery(now.score, chosen);
}

// A browser that refilled the controls itself would do so after this script has drawn the page,
// and without an event. So they have `autocomplete="off"`, and the history's entry keeps them.
function remember() {
  history.replaceState(controls.map((each) => each.value), "");
}

function restore() {
  history.state?.forEach((value, index) => (controls[index].value = value));
  if (filter.selectedIndex < 0) filter.value = ""; // the report was rewritten, with other classes
  update();
}

curves.choose = (score) => {
  threshold.value = score;
  update();
  remember();
};
useWanted.addEventListener("click", () => curves.choose(useWanted.value));
for (const control of controls) {
  control.addEventListener("input", updateInView);
  control.addEventListener("change", remember);
}
addEventListener("hashchange", remember);
addEventListener("pageshow", restore);
restore();
