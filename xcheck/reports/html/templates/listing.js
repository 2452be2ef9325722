// Searches and sorts the static site's table, where no server can.
(() => {
  const search = document.getElementById("rows");
  if (!search) return;
  const form = search.form;
  const body = form.querySelector("tbody");
  const rows = [...body.rows];
  const headers = [...form.querySelectorAll("th")];
  const collator = new Intl.Collator("en", { numeric: true });
  const figure = (text) => parseFloat(text.replaceAll(",", "")) || 0;

  form.addEventListener("submit", (event) => event.preventDefault());
  search.addEventListener("input", () => {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const row of rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
    form.querySelector("output").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length} match`;
  });
  headers.forEach((header, column) => {
    const button = Object.assign(document.createElement("button"), { type: "button", textContent: header.textContent });
    const order = header.matches(".figures") ? (a, b) => figure(a) - figure(b) : collator.compare;
    header.replaceChildren(button);
    button.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1;
      for (const other of headers) other.ariaSort = null;
      header.ariaSort = sign > 0 ? "ascending" : "descending";
      body.append(...rows.sort((a, b) => sign * order(a.cells[column].textContent, b.cells[column].textContent)));
    });
  });
  search.closest(".filters").hidden = false;
})();
