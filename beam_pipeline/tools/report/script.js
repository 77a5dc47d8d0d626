// Enlarges an image on a click, and collects ticked images for exclude.csv.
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
