// Call `handler` with the closest element that matches `selector`, even one added later.
export function delegateEvent(type, selector, handler) {
  addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handler(element, event);
  });
}
