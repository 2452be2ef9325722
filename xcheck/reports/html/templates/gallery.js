"use strict";
// Filters and sorts the cards. Without this script they all show, worst first.
(() => {
  const filters = document.getElementById("filters");
  if (!filters) return;
  const value = (id) => document.getElementById(id)?.value ?? "";
  const list = document.querySelector(".cards");
  const cards = [...list.children].map((node, rank) => {
    const classes = [...node.querySelectorAll("data")].map((data) => data.value);
    const name = node.querySelector("h3").textContent;
    const texts = [...node.querySelectorAll("tbody th, li")].map((cell) => cell.textContent);
    const distance = Number(node.dataset.distance);
    return {
      node,
      rank,
      name,
      classes,
      kinds: [...node.querySelectorAll(".tag")].map((tag) => tag.textContent),
      distance: Number.isFinite(distance) ? distance : Number.MAX_VALUE,
      text: [name, ...classes, ...texts].join("\n").toLowerCase(),
    };
  });
  const collator = new Intl.Collator("en", { numeric: true });
  const orders = {
    rank: (a, b) => a.rank - b.rank,
    distance: (a, b) => b.distance - a.distance || a.rank - b.rank,
    name: (a, b) => collator.compare(a.name, b.name),
  };

  function filter() {
    const [kind, name, text] = [value("kind"), value("class"), value("search").trim().toLowerCase()];
    for (const card of cards) {
      const fits = (!kind || card.kinds.includes(kind)) && (!name || card.classes.includes(name));
      card.node.hidden = !(fits && card.text.includes(text));
    }
    const count = cards.filter((card) => !card.node.hidden).length;
    document.getElementById("matches").textContent = count < cards.length ? `${count} of ${cards.length} match` : "";
  }

  filters.addEventListener("input", (event) => {
    if (event.target.id === "sort") list.append(...cards.sort(orders[value("sort")]).map((card) => card.node));
    else filter();
  });
  filters.hidden = false;
})();
