// Buttons that save each figure as SVG, and each table as CSV or LaTeX.
const LATEX = {
  "\\": "\\textbackslash{}", "^": "\\textasciicircum{}", "~": "\\textasciitilde{}", "<": "\\textless{}",
  ">": "\\textgreater{}", "|": "\\textbar{}", "τ": "$\\tau$", "κ": "$\\kappa$", "−": "$-$", "×": "$\\times$",
  "†": "\\dag{}", "≤": "$\\le$", "≥": "$\\ge$", "λ": "$\\lambda$",
  "`": "\\textasciigrave{}",
};

function textOf(node) {
  if (node.nodeType === Node.TEXT_NODE) return node.data.replace(/\s+/g, " ");
  if (node.matches(".unsaved")) return "";
  if (node.matches(".text")) return `\n${node.textContent}\n`;
  return node.matches("br") ? "\n" : [...node.childNodes].map(textOf).join("");
}

function cellsOf(table) {
  const spread = (cell) => [textOf(cell).trim(), ...Array(cell.colSpan - 1).fill("")];
  return [...table.rows].map((row) => [...row.cells].flatMap(spread));
}

function asCsv(table) {
  // A spreadsheet would run a cell that starts like a formula.
  const quoted = (text) => `"${text.replace(/^[=+\-@]/, "'$&").replaceAll('"', '""')}"`;
  return "\ufeff" + cellsOf(table).map((cells) => cells.map(quoted).join(",") + "\r\n").join("");
}

function asLatex(table) {
  const escaped = (text) =>
    text
      .replace(/[\s\p{Cc}]+/gu, " ")
      .replace(/./gu, (char) => LATEX[char] ?? char.replace(/[#$%&_{}]/, "\\$&"))
      .replace(/-(?=-)/g, "-{}");
  const rows = cellsOf(table);
  const column = table.id === "examples" ? "p{0.3\\linewidth}" : "l";
  // In braces, or a bracket that starts a row would be taken for an argument.
  const lines = rows.map((cells) => cells.map((cell) => `{${escaped(cell)}}`).join(" & ") + " \\\\");
  if (table.tHead) lines.splice(table.tHead.rows.length, 0, "\\hline");
  const columns = column.repeat(Math.max(...rows.map((cells) => cells.length)));
  return [`\\begin{tabular}{${columns}}`, "\\hline", ...lines, "\\hline", "\\end{tabular}", ""].join("\n");
}

function offer(after, title, formats) {
  const bar = Object.assign(document.createElement("div"), { className: "save" });
  for (const [label, [suffix, address]] of Object.entries(formats)) {
    const button = Object.assign(document.createElement("button"), { textContent: label, title: `Save as ${label}` });
    button.addEventListener("click", () => {
      const name = title().toLowerCase().replace(/[^\p{L}\p{N}.@]+/gu, "-").slice(0, 80);
      Object.assign(document.createElement("a"), { href: address(), download: `${name}.${suffix}` }).click();
    });
    bar.append(button);
  }
  after.after(bar);
}

const addressOf = (text) => URL.createObjectURL(new Blob([text]));
for (const image of document.images) offer(image, () => image.alt, { SVG: ["svg", () => image.src] });
for (const table of document.querySelectorAll("table")) {
  const formats = { CSV: ["csv", () => addressOf(asCsv(table))], LaTeX: ["tex", () => addressOf(asLatex(table))] };
  offer(table, () => table.caption?.textContent ?? "table", formats);
}
