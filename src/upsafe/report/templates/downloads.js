// Buttons that save each figure as SVG, and each table as CSV or LaTeX. A table is saved from its data, and never from
// what its cells show: a header, and rows of numbers, texts and nulls.

function asCsv({ header, rows }) {
  // A spreadsheet would run a text that starts like a formula.
  const quoted = (text) => `"${text.replace(/^(\s*[=+\-@＝＋－＠]|[\t\r\n])/, "'$&").replaceAll('"', '""')}"`;
  const field = (value) => (typeof value === "string" ? quoted(value) : (value ?? ""));
  return "\ufeff" + [header, ...rows].map((values) => values.map(field).join(",") + "\r\n").join("");
}

function offer(element, formats) {
  const bar = Object.assign(document.createElement("div"), { className: "save" });
  for (const [label, [suffix, address]] of Object.entries(formats)) {
    const button = Object.assign(document.createElement("button"), { textContent: label, title: `Save as ${label}` });
    button.addEventListener("click", () => {
      const download = `${element.dataset.name}.${suffix}`;
      Object.assign(document.createElement("a"), { href: address(), download }).click();
    });
    bar.append(button);
  }
  element.after(bar);
}

function offerTable(table, data) {
  const address = (format) => () => URL.createObjectURL(new Blob([format(data())]));
  offer(table, { CSV: ["csv", address(asCsv)], LaTeX: ["tex", address(asLatex)] });
}

for (const image of document.images) offer(image, { SVG: ["svg", () => image.src] });
for (const data of document.querySelectorAll("table + script")) {
  offerTable(data.previousElementSibling, () => JSON.parse(data.textContent));
}
