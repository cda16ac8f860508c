// What the reader is looking at. It is all in the address, so a link or a reload shows the same.

export const place = () => new URLSearchParams(location.hash.slice(1));
export const linkTo = (parameters) => `#${new URLSearchParams(parameters)}`;

export function offsetOf(list) {
  const offset = Number(place().get(list));
  return Number.isSafeInteger(offset) && offset > 0 ? offset : 0;
}

// A search, an order or a page of a list is not a step for the browser's Back button.
export function adjust(changes) {
  const parameters = place();
  for (const [name, value] of Object.entries(changes)) {
    if (value) parameters.set(name, value);
    else parameters.delete(name);
  }
  history.replaceState(history.state, "", linkTo(parameters));
  dispatchEvent(new Event("adjust"));
}
