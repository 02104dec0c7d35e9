"use strict";
const PAGE_SIZE = 12, POLL_MILLISECONDS = 2000;
const OPERATORS = { in: "=", not: "≠", lt: "<", lte: "≤", gt: ">", gte: "≥" };
const EVENTS = ["", "view", "purchase", "dislike"];
// The URL's fragment stores the non-default state, so that Reload and Back restore it.
const DEFAULT_STATE = {
  kind: "recommend", user: null, clicks: [], dial: null, diversity: 0, maxRepeats: null,
  where: [], boost: [], maxPer: [], pin: [], deny: [], offset: 0, selected: null,
};

const $ = id => document.getElementById(id);
const titles = new Map(), pendingRequests = new Map();
let state = readState(), about = null, listedItems = [], language = "curl", historyKey = null;

// Strings become text nodes, so ids and titles are never read as markup.
function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}
const createSpan = (className, text) => createElement("span", { className }, text);
const formatCount = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const getTitle = id => titles.get(id) || id;
const describePopularity = item =>
  item.users ? formatCount(item.users, "user") : item.is_new ? "new" : "no likes";

function createBar(share) {
  const bar = createSpan(share < 0 ? "bar negative" : "bar", "");
  bar.style.width = `${100 * Math.abs(share)}%`;
  return createElement("span", { className: "track" }, bar);
}

// Keeps the keyboard focus on the control with the same name, or else moves it to `fallback`.
function replaceControls(parent, children, fallback) {
  const hadFocus = parent.contains(document.activeElement), { name } = document.activeElement;
  parent.replaceChildren(...children);
  if (!hadFocus) return;
  const controls = [...parent.querySelectorAll("button:enabled, select")];
  (controls.find(control => control.name === name) ?? controls[0] ?? fallback).focus();
}

function showError(panel, message, retry) {
  const button = createElement("button", { className: "action", onclick: retry }, "Retry");
  $(`${panel}-error`).replaceChildren(...(message ? [message, button] : []));
  $(`${panel}-error`).hidden = !message;
}

// Resolves to the response, to null if it failed, or to undefined if a later request replaced it.
async function fetchPanel(panel, path, body, retry) {
  pendingRequests.get(panel)?.abort();
  const controller = new AbortController(), token = sessionStorage.getItem("token");
  pendingRequests.set(panel, controller);
  let message;
  try {
    const response = await fetch(path, {
      method: body ? "POST" : "GET",
      headers: { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) },
      body: JSON.stringify(body),
      signal: controller.signal,
    });
    const content = await response.json().catch(() => null);
    if (controller.signal.aborted) return undefined;
    if (response.status === 401) return showLogin();
    if (response.ok && content) {
      showError(panel, "");
      return content;
    }
    message = content?.detail ?? `The server answered with status ${response.status}.`;
  } catch {
    if (controller.signal.aborted) return undefined;
    message = "The server did not answer.";
  }
  showError(panel, message, retry);
  return null;
}

function showLogin() {
  for (const controller of pendingRequests.values()) controller.abort();
  about = null;
  $("about").textContent = "";
  document.querySelector("main").hidden = true;
  $("login").hidden = false;
  $("login-error").hidden = !sessionStorage.getItem("token");
  $("login-error").textContent = "The server does not accept that token. Enter its current one.";
  $("token").value = "";
  $("token").focus();
}

function readState() {
  try {
    const saved = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    const isValid = ([name, value]) => name in DEFAULT_STATE
      && Array.isArray(value) === Array.isArray(DEFAULT_STATE[name]);
    return { ...DEFAULT_STATE, ...Object.fromEntries(Object.entries(saved).filter(isValid)) };
  } catch {
    return { ...DEFAULT_STATE };
  }
}

function writeState(replacesEntry) {
  const changed = Object.entries(state).filter(
    ([name, value]) => JSON.stringify(value) !== JSON.stringify(DEFAULT_STATE[name]));
  const fragment = `#${encodeURIComponent(JSON.stringify(Object.fromEntries(changed)))}`;
  if (fragment !== location.hash) history[replacesEntry ? "replaceState" : "pushState"](null, "", fragment);
}

// Any change but paging returns to the first page. A slider is saved only once it is released.
function updateState(changes, isSaved = true) {
  state = { ...state, offset: 0, selected: null, ...changes };
  if (isSaved) writeState(false);
  $("explanation").classList.remove("open");
  refreshPage();
}

function buildConditions(conditions) {
  const where = new Map();
  for (const { column, operator, value } of conditions) {
    const tests = where.get(column) ?? {};
    tests[operator] = operator === "in" || operator === "not" ? [...tests[operator] ?? [], value] : value;
    where.set(column, tests);
  }
  return Object.fromEntries(where);
}

function buildRequest() {
  const { kind, clicks } = state;
  const subject = kind === "similar" ? { item: clicks.at(-1)?.item } : {
    user: state.user,
    items: clicks.map(click => click.event ? click : click.item),
    dial: state.dial,
    max_repeats: state.maxRepeats,
  };
  const fields = {
    ...subject,
    k: PAGE_SIZE,
    offset: state.offset || null,
    diversity: state.diversity || null,
    where: buildConditions(state.where),
    boost: state.boost.map(boost => ({ where: buildConditions([boost]), factor: boost.factor })),
    max_per: Object.fromEntries(state.maxPer.map(({ column, quota }) => [column, quota])),
    pin: state.pin,
    deny: state.deny,
  };
  const isGiven = value => value != null && (typeof value !== "object" || Object.keys(value).length);
  return Object.fromEntries(Object.entries(fields).filter(([, value]) => isGiven(value)));
}

function renderRequest() {
  const quoteForShell = text => `'${text.replaceAll("'", "'\\''")}'`;
  const request = buildRequest(), { item, items = [], ...keywords } = request;
  const method = { recommend: "recommend_for", similar: "similar_items", complements: "recommend_complements" };
  const pythonArguments = [
    JSON.stringify(item ?? items),
    ...Object.entries(keywords).map(([name, value]) => `${name}=${JSON.stringify(value)}`),
  ];
  $("request").textContent = language === "python"
    ? `model.${method[state.kind]}(${pythonArguments.join(", ")})`
    : [
      `curl ${quoteForShell(new URL(state.kind, location).href)}`,
      ...(sessionStorage.getItem("token") ? ['--oauth2-bearer "$DCLMDB_TOKEN"'] : []),
      "-H 'Content-Type: application/json'",
      `-d ${quoteForShell(JSON.stringify(request))}`,
    ].join(" \\\n  ");
  for (const button of $("languages").children) button.ariaPressed = button.value === language;
  $("copy").textContent = "Copy";
}

function createChip(label, name, onclick) {
  return createElement("li", {}, createElement("button", { name, title: "Remove", onclick }, createSpan("name", label)));
}

function renderClicks() {
  const { clicks } = state, setClicks = changed => updateState({ clicks: changed });
  replaceControls($("clicks"), clicks.map((click, index) => {
    const createControl = (tag, action, properties, ...children) => createElement(
      tag, { name: `${action} ${click.item}`, ariaLabel: `${action} ${getTitle(click.item)}`, ...properties }, ...children);
    const onchange = ({ target }) =>
      setClicks(clicks.with(index, { item: click.item, ...(target.value && { event: target.value }) }));
    const options = EVENTS.map(value =>
      createElement("option", { value, selected: value === (click.event ?? "") }, value || "like"));
    const moveUp = () => setClicks(clicks.toSpliced(index - 1, 2, click, clicks[index - 1]));
    return createElement("li", {},
      createSpan("muted", `${index + 1}`),
      createSpan("name", getTitle(click.item)),
      createControl("select", "Event of", { onchange }, ...options),
      createControl("button", "Move up", { disabled: !index, onclick: moveUp }, "↑"),
      createControl("button", "Remove", { onclick: () => setClicks(clicks.toSpliced(index, 1)) }, "×"));
  }), $("find-item"));
}

function renderControls() {
  const userChips = state.user === null ? [] : [createChip(state.user, "user", () => updateState({ user: null }))];
  replaceControls($("user"), userChips, $("find-user"));
  renderClicks();
  const formatCondition = ({ column, operator, value }) => `${column} ${OPERATORS[operator]} ${value}`;
  const formatters = {
    where: formatCondition,
    boost: boost => `boost ${formatCondition(boost)} by ${boost.factor}`,
    maxPer: ({ column, quota }) => `at most ${quota} per ${column}`,
    pin: id => `pin ${getTitle(id)}`,
    deny: id => `deny ${getTitle(id)}`,
  };
  const chips = Object.entries(formatters).flatMap(([name, format]) => state[name].map((entry, index) =>
    createChip(format(entry), name, () => updateState({ [name]: state[name].toSpliced(index, 1) }))));
  replaceControls($("active-options"), chips, $("kinds").firstElementChild);

  const dial = state.dial ?? (state.kind === "recommend" ? about.dial : 0);
  Object.assign($("dial"), {
    min: Math.min(about.dial - 2, dial).toFixed(6), max: Math.max(about.dial + 2, dial).toFixed(6), value: dial,
  });
  $("dial-value").value = dial.toFixed(1);
  $("diversity").value = $("diversity-value").value = state.diversity;
  $("max-repeats").value = state.maxRepeats ?? "";
  $("max-repeats").disabled = state.kind === "similar";
  $("previous").disabled = !state.offset;
  for (const button of $("kinds").children) button.ariaPressed = button.value === state.kind;
  renderRequest();
}

function renderOperands() {
  const column = about.columns.find(({ name }) => name === $("column").value);
  if (!column) return;
  const operators = Object.entries(OPERATORS).slice(0, ["number", "date"].includes(column.type) ? 6 : 2);
  $("operator").replaceChildren(...operators.map(([value, symbol]) => createElement("option", { value }, symbol)));
  $("operands").replaceChildren(...column.examples.map(value => createElement("option", { value })));
  $("operand").placeholder = column.examples.length ? `such as ${column.examples[0]}` : "";
}

const storeTitles = items => items.forEach(item => titles.set(item.id, item.title));

async function refreshTitles() {
  const ids = [...state.clicks.map(click => click.item), ...state.pin, ...state.deny];
  const missing = ids.filter(id => !titles.has(id));
  const content = missing.length && await fetchPanel("titles", "explore/items", { items: missing }, refreshTitles);
  if (!content) return;
  storeTitles(content);
  renderControls();
}

async function refreshHistory(isContinued = false) {
  const key = JSON.stringify([state.user, about.version]);
  if (key === historyKey && !isContinued) return;
  historyKey = key;
  if (!isContinued) {
    pendingRequests.get("history")?.abort();
    showError("history", "");
    $("history").replaceChildren();
    $("history").hidden = $("history-heading").hidden = $("more-history").hidden = true;
  }
  if (state.user === null) return;
  const body = { user: state.user, offset: $("history").children.length };
  const content = await fetchPanel("history", "explore/history", body, () => refreshHistory(true));
  if (!content) return;
  $("history").append(...content.items.map(item => createElement("li", { className: "name" }, item.title || item.id)));
  $("history-heading").textContent = content.count
    ? `Their ${formatCount(content.count, "item")}${content.is_sorted ? ", latest first" : ""}`
    : "The model has no items of this user";
  $("history").hidden = $("history-heading").hidden = false;
  $("more-history").hidden = $("history").children.length >= content.count;
}

function summarizeList({ items, fallback, unknown_items: unknownItems }) {
  const subject = {
    recommend: fallback ? "A new visitor's list. Pick a user or an item for a personal one." : "",
    similar: `Similar to ${getTitle(state.clicks.at(-1)?.item)}.`,
    complements: "Bought together with this basket.",
  }[state.kind];
  const mean = Math.round(items.reduce((sum, item) => sum + item.users, 0) / items.length);
  return [
    subject,
    items.length ? `These items have ${formatCount(mean, "user")} on average.` : "No item is left to list.",
    unknownItems.length ? `The model does not know ${unknownItems.join(", ")}.` : "",
  ].filter(Boolean).join(" ");
}

async function refreshList() {
  let content = null;
  const needsItem = state.kind !== "recommend" && !state.clicks.length;
  pendingRequests.get("explanation")?.abort();
  $("list").ariaBusy = true;
  if (needsItem) {
    pendingRequests.get("list")?.abort();
    showError("list", "");
  } else {
    const route = state.kind === "recommend" ? "list" : state.kind;
    content = await fetchPanel("list", `explore/${route}`, buildRequest(), refreshList);
    if (content === undefined) return;
  }
  listedItems = content?.items ?? [];
  storeTitles(listedItems);
  $("summary").textContent = content ? summarizeList(content) : needsItem ? "Add an item to the clicks first." : "";
  $("dial").disabled = state.kind === "similar" || Boolean(content?.fallback);
  $("next").disabled = listedItems.length < PAGE_SIZE;
  replaceControls($("list"), listedItems.map((item, index) => createElement("li", {}, createElement("button",
    { name: item.id, onclick: () => { selectItem(item.id); $("explanation").classList.add("open"); } },
    createSpan("muted number", `${state.offset + index + 1}`),
    createSpan("name", getTitle(item.id)),
    createBar(item.users / about.max_user_count),
    createSpan("muted number", describePopularity(item))))), $("previous"));
  $("list").ariaBusy = false;
  refreshExplanation();
}

const getSelectedItem = () => listedItems.find(item => item.id === state.selected) ?? listedItems[0];

function selectItem(id) {
  state.selected = id;
  writeState(true);
  refreshExplanation();
}

function renderBars(name, rows) {
  const largest = Math.max(...rows.map(([, value]) => Math.abs(value)), 1e-9);
  $(`${name}-heading`).hidden = !rows.length;
  $(name).replaceChildren(...rows.map(([label, value]) => createElement("li", {},
    createSpan("name", label), createBar(value / largest),
    createSpan("number", (value > 0 ? "+" : "") + value.toFixed(2)))));
}

async function refreshExplanation() {
  const item = getSelectedItem();
  for (const button of $("list").querySelectorAll("button")) button.ariaPressed = button.name === item?.id;
  pendingRequests.get("explanation")?.abort();
  showError("explanation", "");
  // Isolate the title, because right-to-left text could reorder the adjacent id.
  $("subject").replaceChildren(createSpan("name", item ? getTitle(item.id) : ""), item?.title ? ` (${item.id})` : "");
  $("item-actions").hidden = !item;
  $("reason").textContent = "";
  renderBars("parts", []);
  renderBars("losses", []);
  if (!item) return;
  const prefix = state.pin.includes(item.id) ? "It is pinned. " : "";
  if (state.kind !== "recommend") {
    $("reason").textContent = prefix || (state.kind === "similar"
      ? `The same kind of users choose it and ${getTitle(state.clicks.at(-1).item)}.`
      : "It is ranked by how often it shares an order with this basket's items, and then by its sales.");
    return;
  }
  const content = await fetchPanel("explanation", "explore/why", { ...buildRequest(), item: item.id }, refreshExplanation);
  if (!content) return;
  $("reason").textContent = prefix || content.summary;
  renderBars("parts", Object.entries(content.parts));
  renderBars("losses", content.items.map((own, index) => [own.title || own.id, content.losses[index]]));
}

function refreshPage() {
  if (!about) return;
  renderControls();
  refreshTitles();
  refreshHistory();
  refreshList();
}

async function refreshAbout() {
  const content = await fetchPanel("about", "explore/about", undefined, refreshAbout);
  if (!content) return;
  const hadLogin = !$("login").hidden, column = $("column").value;
  about = content;
  historyKey = null;
  titles.clear();
  $("login").hidden = true;
  document.querySelector("main").hidden = false;
  if (hadLogin) $("find-user").focus();
  $("about").textContent =
    `${about.method}, with ${formatCount(about.users, "user")} and ${formatCount(about.items, "item")}; version ${about.version}`;
  $("rules").textContent = about.rules;
  $("condition").hidden = !about.columns.length;
  $("column").replaceChildren(...about.columns.map(({ name }) =>
    createElement("option", { value: name, selected: name === column }, name)));
  renderOperands();
  refreshPage();
}

async function pollVersion() {
  if (!about || document.hidden) return;
  const health = await fetchPanel("about", "health", undefined, refreshAbout);
  if (health && health.version !== about?.version) refreshAbout();
}

function addSearch(kind, describeMatch, chooseMatch) {
  const field = $(`find-${kind}`), listbox = $(`${kind}-matches`);
  let matches = [], activeIndex = 0, searchedText = null;

  function renderMatches() {
    listbox.replaceChildren(...matches.map((match, index) => createElement("li",
      { id: `${kind}-match-${index}`, role: "option", ariaSelected: index === activeIndex, onclick: () => acceptMatch(match) },
      createSpan("name", match.title || match.id), createSpan("muted number", describeMatch(match)))));
    if (searchedText && !matches.length) listbox.append(createElement("li", { className: "muted" }, "Nothing matches."));
    field.ariaExpanded = matches.length > 0;
    field.setAttribute("aria-activedescendant", matches.length ? `${kind}-match-${activeIndex}` : "");
  }
  function closeMatches() {
    pendingRequests.get(kind)?.abort();
    [matches, searchedText] = [[], null];
    renderMatches();
  }
  function acceptMatch(match) {
    field.value = "";
    closeMatches();
    chooseMatch(match);
  }
  async function searchMatches() {
    const text = field.value;
    const found = await fetchPanel(kind, `explore/find?${new URLSearchParams({ kind, text })}`, undefined, searchMatches);
    if (found === undefined) return false;
    [matches, activeIndex, searchedText] = [found ?? [], 0, found && text];
    renderMatches();
    return true;
  }

  field.oninput = field.onclick = searchMatches;
  field.onblur = () => document.hasFocus() && closeMatches();
  listbox.onmousedown = event => event.preventDefault();  // keeps the focus in the field
  field.onkeydown = async event => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") closeMatches();
    if (step) {
      event.preventDefault();
      if (searchedText !== field.value) return searchMatches();
      activeIndex = (activeIndex + step + matches.length) % matches.length;
      renderMatches();
    }
    // The displayed matches may be from an earlier query.
    if (event.key === "Enter" && !event.isComposing && (field.value || matches.length)) {
      if (searchedText !== field.value && !await searchMatches()) return;
      if (matches.length) acceptMatch(matches[activeIndex]);
    }
  };
}

function addClick(id) {
  updateState({ clicks: [...state.clicks.filter(click => click.item !== id), { item: id }] });
}

addSearch("user", user => formatCount(user.items, "item"), user => updateState({ user: user.id }));
addSearch("item", describePopularity, item => { storeTitles([item]); addClick(item.id); });
for (const name of ["dial", "diversity"]) {
  $(name).oninput = () => updateState({ [name]: $(name).valueAsNumber, selected: state.selected }, false);
  $(name).onchange = () => writeState(false);
}
for (const name of ["pin", "deny"]) {
  $(name).onclick = () => updateState({ [name]: [...new Set([...state[name], getSelectedItem().id])] });
}
$("add-click").onclick = () => addClick(getSelectedItem().id);
$("reset").onclick = () => updateState({ dial: null });
$("max-repeats").onchange = ({ target }) => updateState({ maxRepeats: target.value ? target.valueAsNumber : null });
$("column").onchange = renderOperands;
$("condition").onsubmit = event => {
  event.preventDefault();
  const name = event.submitter.value;
  const condition = { column: $("column").value, operator: $("operator").value, value: $("operand").value };
  const isReplaced = other => name === "where" && other.column === condition.column
    && other.operator === condition.operator && !["in", "not"].includes(other.operator);
  if (name === "boost") condition.factor = $("factor").valueAsNumber;
  $("operand").value = "";
  updateState({ [name]: [...state[name].filter(other => !isReplaced(other)), condition] });
};
$("limit").onclick = () => {
  const column = $("column").value, others = state.maxPer.filter(entry => entry.column !== column);
  updateState({ maxPer: [...others, { column, quota: $("quota").valueAsNumber }] });
};
for (const button of $("kinds").children) button.onclick = () => updateState({ kind: button.value });
for (const button of $("languages").children) button.onclick = () => { language = button.value; renderRequest(); };
$("previous").onclick = () => updateState({ offset: Math.max(state.offset - PAGE_SIZE, 0) });
$("next").onclick = () => updateState({ offset: state.offset + PAGE_SIZE });
$("more-history").onclick = () => refreshHistory(true);
$("close").onclick = () => {
  $("explanation").classList.remove("open");
  $("list").querySelector("[aria-pressed=true]")?.focus();
};
$("list").onkeydown = event => {
  const row = event.target.closest("li");
  const button = { ArrowDown: row.nextElementSibling, ArrowUp: row.previousElementSibling }[event.key]?.firstChild;
  if (!button) return;
  event.preventDefault();
  button.focus();
  selectItem(button.name);
};
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("request"));
  try {
    await navigator.clipboard.writeText($("request").textContent);
    $("copy").textContent = "Copied";
  } catch {  // the clipboard needs HTTPS or a loopback address, and the user's permission
    $("copy").textContent = "Selected";
  }
};
$("login").onsubmit = event => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim().replace(/[^\x20-\x7e]/g, "?"));
  refreshAbout();
};
addEventListener("popstate", () => { state = readState(); refreshPage(); });
$("options").open = !matchMedia("(max-width: 60rem)").matches;
setInterval(pollVersion, POLL_MILLISECONDS);
refreshAbout();
