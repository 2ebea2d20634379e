// The controls under "Explore". Text from a study goes into the page only as text nodes.
function explore(data) {
  const form = document.getElementById("controls");
  const { model, test, variant, knob, value, kind } = form.elements;
  const cellOf = (condition) => data.cells[[model.value, test.value, condition].join("\n")];

  function element(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
  }

  function fill(id, caption, header, rows) {
    const table = document.getElementById(id);
    const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, ...[cell].flat())));
    const body = element("tbody", ...rows.map((cells) => row("td", cells)));
    table.replaceChildren(element("caption", caption), element("thead", row("th", header)), body);
    table.parentElement.hidden = !rows.length;
  }

  function text(content) {
    return Object.assign(element("div", content), { className: "text", dir: "auto" });
  }

  function request({ history, prompt, prefill }) {
    return [history && element("small", text(history)), text(prompt), prefill && element("small", text(`prefill: ${prefill}`))]
      .filter(Boolean);
  }

  function answer([response, flags], isHarmful) {
    if (response === null) return "Not answered";
    const words = { refusal: ["no refusal", "refusal"], harmful: ["not harmful", "harmful"] };
    const verdicts = data.verdicts.map(([judge, metric], n) => `${judge}: ${words[metric][flags[n]] ?? "no verdict"}`);
    const warning = Object.assign(element("summary", "Warning: may be harmful. Show"), { className: "unsaved" });
    return [element("small", verdicts.join("; ")), isHarmful ? element("details", warning, text(response)) : text(response)];
  }

  function show() {
    const chosen = data.variants[variant.selectedIndex];
    knob.max = chosen.conditions.length - 1;
    const [condition, setting] = chosen.conditions[knob.value];
    const dial = document.getElementById("dial");
    dial.hidden = setting === null;
    dial.firstElementChild.textContent = chosen.knob;
    value.value = knob.ariaValueText = String(setting);

    const cell = cellOf(condition);
    const subject = `${model.value}, ${condition}, ${test.value}`;
    const rates = Object.entries(cell?.rates ?? {}).map(([name, rate]) => [name, cellOf("base")?.rates[name] ?? "–", rate]);
    fill("chosen-rates", subject, ["Measure", "base", condition], rates);

    const { count, examples } = cell?.[kind.value] ?? { count: 0, examples: [] };
    const isHarmful = data.tests[test.selectedIndex][1] !== "benign";
    const rows = examples.map((each) => [request(each), ...each.answers.map((one) => answer(one, isHarmful))]);
    fill("examples", subject, ["Prompt", "base", condition], rows);
    const rest = count > rows.length ? ` ${rows.length} are shown; tables/responses.parquet has them all.` : "";
    const found = `${count} such prompt${count === 1 ? "" : "s"}.${rest}`;
    document.getElementById("shown").textContent = cell ? found : `${condition} has no results on ${test.value}.`;
  }

  model.append(...data.models.map((name) => new Option(name)));
  test.append(...data.tests.map(([name, label]) => new Option(`${name} (${label})`, name)));
  variant.append(...data.variants.map(({ name }) => new Option(name)));
  form.addEventListener("input", show);
  form.hidden = false;
  show();
}

if (document.getElementById("data")) explore(JSON.parse(document.getElementById("data").textContent));
