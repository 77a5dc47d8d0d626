const enlarged = document.getElementById("enlarged");
const basket = document.getElementById("basket");
const ticked = new Map();
const idOf = (box) => JSON.parse(box.dataset.id);

function enlarge(frame) {
  const box = frame.parentNode.querySelector(".tick");
  const name = document.createElement("p");
  name.textContent = box ? idOf(box) : frame.querySelector("img").alt;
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
  for (const box of document.querySelectorAll(".tick")) box.checked = ticked.has(idOf(box));
  basket.hidden = !ticked.size;
  basket.querySelector("b").textContent = ticked.size;
});

// A spreadsheet would run a cell that begins as a formula does.
const cell = (text) => `"${text.replace(/^'*[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;

basket.querySelector("a").addEventListener("click", ({ currentTarget }) => {
  const lines = [["id", "issue"], ...ticked].map((row) => row.map(cell).join(",") + "\n");
  currentTarget.href = "data:text/csv;charset=utf-8," + encodeURIComponent("\ufeff" + lines.join(""));
});
