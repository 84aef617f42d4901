// Keeps the end of a growing answer in view, unless the reader has scrolled up or is looking at a token.

import { card } from "./card.js";
import { byId } from "./dom.js";

const SLACK = 24;
const scroller = byId("scroller");
let following = true;
let lastTop = 0;

export function follow() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
}

// Text may have grown between a scroll and its event, so only a move upwards ends the following.
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < SLACK;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});

new ResizeObserver(() => {
  if (following && !card.held && !byId("chat").hidden) follow();
}).observe(byId("views"));
