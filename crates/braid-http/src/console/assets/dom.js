// Builds elements and patches the DOM. Strings are always inserted as text, never as HTML.

const createBuilder =
  (createElement) =>
  (spec, ...contents) => {
    const [tag, ...classes] = spec.split(".");
    const element = createElement(tag);
    if (classes.length > 0) element.setAttribute("class", classes.join(" "));
    for (const content of contents.flat(Infinity)) {
      if (content === null || content === undefined || content === false) continue;
      if (content.constructor === Object) {
        Object.entries(content).forEach(([name, value]) => element.setAttribute(name, value));
      } else {
        element.append(content);
      }
    }
    return element;
  };

/** `html("a.muted", { href }, "text")`: a tag with classes, then attributes and children. */
export const html = createBuilder((tag) => document.createElement(tag));
export const svg = createBuilder((tag) =>
  document.createElementNS("http://www.w3.org/2000/svg", tag)
);

/** Patches `parent` to contain `contents`. Unchanged nodes keep their selection and focus. */
export function renderInto(parent, ...contents) {
  patchChildren(parent, html("div", contents));
}

function patchChildren(parent, model) {
  const newChildren = Array.from(model.childNodes);
  while (parent.childNodes.length > newChildren.length) parent.lastChild.remove();
  newChildren.forEach((newChild, index) => {
    const oldChild = parent.childNodes[index];
    if (!oldChild) {
      parent.append(newChild);
    } else if (oldChild.nodeName !== newChild.nodeName) {
      oldChild.replaceWith(newChild);
    } else if (oldChild.nodeType === Node.TEXT_NODE) {
      if (oldChild.data !== newChild.data) oldChild.data = newChild.data;
    } else {
      for (const name of new Set([
        ...oldChild.getAttributeNames(),
        ...newChild.getAttributeNames(),
      ])) {
        const value = newChild.getAttribute(name);
        if (value === null) oldChild.removeAttribute(name);
        else if (value !== oldChild.getAttribute(name)) oldChild.setAttribute(name, value);
      }
      patchChildren(oldChild, newChild);
    }
  });
}

export const renderEmptyState = (title, ...details) =>
  html("div.empty", html("strong", title), details);

/** Creates a titled panel. `showError` dims its last contents and shows the error above them. */
export function createCard(id, title, ...controls) {
  const errorBanner = html("p.problem", { role: "alert" });
  const body = html("div.body", html("div.empty", "Loading…"));
  const root = html(
    "section.card",
    { id },
    html("div.head", html("h2", title), controls),
    errorBanner,
    body
  );
  let isLoaded = false;
  const setError = (message) => {
    renderInto(errorBanner, message);
    root.classList.toggle("stale", message !== null);
  };
  return {
    root,
    show(...contents) {
      isLoaded = true;
      setError(null);
      renderInto(body, contents);
    },
    showError(error) {
      setError(error.message);
      if (!isLoaded) renderInto(body);
    },
  };
}

/** A heading that starts with `#` marks a numeric column. */
export function renderTable(headings, rows) {
  const renderCell = (tag, index, content) =>
    html(headings[index][0] === "#" ? `${tag}.number` : tag, content);
  const head = html(
    "tr",
    headings.map((item, index) => renderCell("th", index, item.replace("#", "")))
  );
  const body = rows.map((row) =>
    html(
      "tr",
      row.map((item, index) => renderCell("td", index, item))
    )
  );
  return html("div.scroll", html("table", html("thead", head), html("tbody", body)));
}

export function renderTiles(pairs) {
  return html(
    "dl.tiles",
    pairs.map(([label, value]) => html("div", html("dt", label), html("dd", value)))
  );
}

export const renderBadge = (tone, text) => html(`span.badge.${tone}`, text);

/** Creates pagination buttons. Pass each response's next cursor to `setNextCursor`. */
export function createPager(refresh) {
  const firstButton = html("button", { type: "button", hidden: "" }, "First page");
  const nextButton = html("button", { type: "button", hidden: "" }, "Next page");
  let nextCursor = null;
  const pager = {
    buttons: [firstButton, nextButton],
    cursor: null,
    setNextCursor(cursor) {
      nextCursor = cursor;
      firstButton.hidden = pager.cursor === null;
      nextButton.hidden = nextCursor === null;
    },
    goToCursor(cursor) {
      pager.cursor = cursor;
      refresh();
    },
  };
  firstButton.onclick = () => pager.goToCursor(null);
  nextButton.onclick = () => pager.goToCursor(nextCursor);
  return pager;
}
