// Only a page of rows is laid out at a time, which keeps thousands of nodes quick.
const PAGE = 200;
const [table, search, count, more] = ["table", "search", "count", "more"].map((id) => document.getElementById(id));
const body = table.tBodies[0];
const rows = [...body.rows].map((row) => ({ row, text: [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase() }));
let shown = PAGE;

function show() {
  const words = search.value.toLowerCase().split(/\s+/);
  const found = rows.filter(({ text }) => words.every((word) => text.includes(word)));
  body.replaceChildren(...found.slice(0, shown).map(({ row }) => Object.assign(row, { hidden: false })));
  count.textContent = `${found.length} of ${rows.length} nodes`;
  more.hidden = found.length <= shown;
}

function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const numeric = heading.classList.contains("number");
  const collator = new Intl.Collator(undefined, { numeric: true });
  for (const each of rows) {
    const cell = each.row.cells[heading.cellIndex];
    each.key = cell.dataset.value ?? cell.textContent.trim();
  }
  const order = (a, b) => (numeric ? a - b : collator.compare(a, b));
  rows.sort((a, b) => (a.key === "") - (b.key === "") || sign * order(a.key, b.key));
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  show();
}

search.addEventListener("input", () => {
  shown = PAGE;
  show();
});
more.addEventListener("click", () => {
  shown *= 4;
  show();
});
document.addEventListener("click", ({ target }) => {
  const heading = target.closest("#table th");
  const link = target.closest("[data-find]");
  if (heading) sortBy(heading);
  if (link) {
    search.value = link.dataset.find;
    show();
    search.scrollIntoView({ block: "center" });
  }
});
show();
