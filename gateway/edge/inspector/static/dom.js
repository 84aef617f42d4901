// Elements are built from nodes and strings, never from markup, so that text stays text.

export const byId = (id) => document.getElementById(id);

/** `make("p.error", { title }, "text", node)`. Children that are null or false are left out. */
export function make(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

export const smallButton = (label, onclick, properties) => make("button.small", { onclick, ...properties }, label);

export function errorBox(title, message) {
  return make("p.error", { role: "alert" }, make("strong", {}, title), " ", message);
}

export function emptyState(title, text, ...buttons) {
  return make("div.empty", {}, make("h2", {}, title), make("p", {}, text), make("div", {}, ...buttons));
}
