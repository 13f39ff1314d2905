// Shows any picture in a dialog that fills the window. The browser closes it on Escape.

const dialog = document.getElementById("enlarged");
const panels = document.getElementById("panels");
const sides = document.getElementById("sides");
let enlarged = null; // the figure

function enlarge(figure) {
  if (!figure) return;
  enlarged = figure;
  const all = [...figure.querySelectorAll("svg")];
  all.forEach((each, index) => (sides.options[index + 1].text = each.ariaLabel));
  const shown = sides.value === "" ? all : [all[sides.value]];
  panels.replaceChildren(...shown.map((each) => each.cloneNode(true)));
  document.getElementById("enlarged-caption").textContent = figure.querySelector("figcaption").textContent;
  if (!dialog.open) dialog.showModal();
  // Side by side, or one above the other: whichever makes them larger.
  const { width, height } = shown[0].viewBox.baseVal;
  const [across, down] = [panels.clientWidth / width, panels.clientHeight / height];
  panels.style.gridAutoFlow = Math.min(across / 2, down) >= Math.min(across, down / 2) ? "column" : "row";
}

const captionSwitches = document.querySelectorAll(".captions");
for (const each of captionSwitches) {
  each.addEventListener("input", () => captionSwitches.forEach((other) => (other.checked = each.checked)));
}

document.addEventListener("click", ({ target }) => enlarge(target.closest(".enlarge")?.parentElement));
document.getElementById("previous").addEventListener("click", () => enlarge(enlarged.previousElementSibling));
document.getElementById("next").addEventListener("click", () => enlarge(enlarged.nextElementSibling));
document.getElementById("close").addEventListener("click", () => dialog.close());
sides.addEventListener("input", () => enlarge(enlarged));
addEventListener("resize", () => dialog.open && enlarge(enlarged));
dialog.addEventListener("close", () => dialog.open || enlarged.querySelector(".enlarge").focus());
dialog.addEventListener("keydown", ({ key, target }) => {
  const neighbours = { ArrowLeft: enlarged.previousElementSibling, ArrowRight: enlarged.nextElementSibling };
  if (target !== sides) enlarge(neighbours[key]);
});
