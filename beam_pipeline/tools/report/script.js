// Enlarges an image on a click, collects ticked images for exclude.csv, and filters the images.
const enlarged = document.getElementById("enlarged");
const basket = document.getElementById("basket");
// The issue of each ticked image, by its id.
const ticked = new Map();
const idOf = (checkbox) => JSON.parse(checkbox.dataset.id);

function enlarge(frame) {
  const checkbox = frame.parentNode.querySelector(".tick");
  const name = document.createElement("p");
  name.textContent = checkbox ? idOf(checkbox) : frame.querySelector("img").alt;
  enlarged.replaceChildren(frame.cloneNode(true), name);
  enlarged.className = frame.closest(".alpha") ? "alpha" : "";
  enlarged.showModal();
}

document.addEventListener("click", ({ target }) => {
  if (enlarged.open) enlarged.close();
  else if (target.closest(".frame")) enlarge(target.closest(".frame"));
});

document.addEventListener("keydown", ({ key, target }) => {
  if (key === "Enter" && target.matches(".frame")) target.click();
});

document.addEventListener("change", ({ target }) => {
  if (!target.matches(".tick")) return;
  if (target.checked) ticked.set(idOf(target), target.value);
  else ticked.delete(idOf(target));
  // One image can be on the page several times.
  for (const checkbox of document.querySelectorAll(".tick")) {
    checkbox.checked = ticked.has(idOf(checkbox));
  }
  basket.hidden = !ticked.size;
  basket.querySelector("b").textContent = ticked.size;
});

// Quotes a CSV cell. Text that begins like a formula gets an apostrophe, so that a spreadsheet
// does not run it.
const csvCell = (text) => `"${text.replace(/^'*[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;

basket.querySelector("a").addEventListener("click", ({ currentTarget }) => {
  const lines = [["id", "issue"], ...ticked].map((row) => row.map(csvCell).join(",") + "\n");
  currentTarget.href = "data:text/csv;charset=utf-8," + encodeURIComponent("\ufeff" + lines.join(""));
});

// Returns what the filters need to know about one figure of a contact sheet.
function describe(figure) {
  const id = idOf(figure.querySelector(".tick"));
  const split = JSON.parse(figure.closest(".split").dataset.split);
  const sheet = JSON.parse(figure.closest(".sheet").dataset.name);
  const classes = JSON.parse(figure.dataset.classes);
  const caption = figure.querySelector("figcaption")?.textContent ?? "";
  const text = [id, ...classes, caption].join("\n").toLowerCase();
  return { figure, id, split, sheet, classes, text };
}

// Adds each distinct name to a drop-down list, which is hidden if there are no names.
function addChoices(select, names) {
  for (const name of new Set(names)) select.add(new Option(name, name));
  select.hidden = !names.length;
}

// Hides the sheets and splits whose figures are all hidden, and narrows the other sheets to fit.
function fitSheets(isFiltered) {
  const shownIn = (element) => element.querySelectorAll("figure:not([hidden])").length;
  for (const sheet of document.querySelectorAll(".sheet")) {
    sheet.hidden = !shownIn(sheet);
    sheet.style.setProperty("--n", shownIn(sheet));
  }
  for (const split of document.querySelectorAll(".split")) {
    split.hidden = isFiltered && !shownIn(split);
    if (isFiltered) split.open = true;
  }
}

// Returns the images that pass the filters. An image that is on several sheets is returned once,
// from the sheet of the chosen class if it is there.
function passing(images, words, split, className) {
  const byId = new Map();
  for (const image of images) {
    if (split && image.split !== split) continue;
    if (className && !image.classes.includes(className)) continue;
    if (!words.every((word) => image.text.includes(word))) continue;
    if (!byId.has(image.id) || image.sheet === className) byId.set(image.id, image);
  }
  return [...byId.values()];
}

function setUpFilters(filters) {
  const [search, splitFilter, classFilter, status] = filters.children;
  const images = [...document.querySelectorAll(".sheet figure")].map(describe);
  const total = new Set(images.map((image) => image.id)).size;
  const inOrder = new Intl.Collator("en", { numeric: true }).compare;
  addChoices(splitFilter, images.map((image) => image.split));
  addChoices(classFilter, images.flatMap((image) => image.classes).sort(inOrder));

  function update() {
    const words = search.value.toLowerCase().match(/\S+/g) ?? [];
    const isFiltered = Boolean(words.length || splitFilter.value || classFilter.value);
    const shown = new Set(passing(images, words, splitFilter.value, classFilter.value));
    for (const image of images) image.figure.hidden = isFiltered && !shown.has(image);
    fitSheets(isFiltered);
    status.textContent = isFiltered ? `${shown.size} of ${total} on this page` : "";
    document.getElementById("filter-note").hidden = !isFiltered;
  }
  filters.addEventListener("input", update);
  filters.addEventListener("change", update);
}

// The page of a feature set has no images to filter.
document.querySelectorAll("#filters").forEach(setUpFilters);
