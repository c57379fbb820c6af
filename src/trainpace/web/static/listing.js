// A static site's list has all its rows. This searches and pages them as listing.py does.
"use strict";
(() => {
  const { parameter } = trainpace;
  const form = document.getElementById("search");
  const [size, minOfHash] = [form.dataset.pageSize, form.dataset.minOfHash].map(Number);
  const selects = [...form.querySelectorAll("select")];
  for (const field of [form.q, ...selects]) trainpace.fill(field);

  const words = form.q.value.toLowerCase().split(/\s+/);
  const has = (text, word) => text.toLowerCase().includes(word);
  const rows = [...document.querySelectorAll("#listed tbody tr")];
  const found = rows.filter(
    ({ dataset }) =>
      words.every((word) => has(dataset.text, word) || (word.length >= minOfHash && has(dataset.hashes, word))) &&
      selects.every(({ name, value }) => !value || dataset[name] === value),
  );
  const pages = Math.ceil(found.length / size);
  const page = Math.max(Math.min(parseInt(parameter("page")) || 1, pages), 1);
  const shown = found.slice((page - 1) * size, page * size);
  document.querySelector("#listed tbody").replaceChildren(...shown);
  document.getElementById("listed").parentElement.hidden = !found.length;

  const [from, to, total] = [(page - 1) * size + 1, (page - 1) * size + shown.length, found.length].map((number) =>
    number.toLocaleString("en-US"),
  );
  document.querySelector(".pager output").value = found.length ? `${from} to ${to} of ${total}` : "Nothing matches.";
  for (const [relation, other] of [["prev", page - 1], ["next", page + 1]]) {
    const query = new URLSearchParams(location.search);
    query.set("page", other);
    Object.assign(document.querySelector(`.pager [rel=${relation}]`), { href: `?${query}`, hidden: other < 1 || other > pages });
  }
})();
