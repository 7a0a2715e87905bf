// Helpers for the page's elements. All text is written as text nodes, so none is read as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, text = "") {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text;
  return made;
}

/** Shows a message in the form, or with "" hides the last one. */
export function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
  if (message) byId("error").scrollIntoView({ block: "nearest" });
}
