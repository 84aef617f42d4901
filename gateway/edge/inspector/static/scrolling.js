// Keeps the reader's place, and the end of growing text in view unless the reader has scrolled up or is at a token.

import { card } from "./card.js";
import { byId } from "./dom.js";

const MARGIN = 40; // kept clear under the text
const SLACK = 24;
const scroller = byId("scroller");
let watched = byId("chat");
let drawnHeight = 0; // of what is watched
let following = false;
let lastTop = 0;
let reservedTop = 0;

/** Brings the end of `element` into view, and keeps it there as it grows. It never scrolls up. */
export function follow(element) {
  watch(element);
  following = true;
  catchUp();
}

/** Follows `element` only once the reader has scrolled to its end. */
export function watch(element) {
  resizes.unobserve(watched);
  resizes.observe((watched = element));
  following = false;
}

/** For a view that is read from its start. */
export function startAtTop(element) {
  watch(element);
  scroller.scrollTop = 0;
}

/** Call before the view gets shorter. Blank space then takes the place of what went, so that nothing above it moves. */
export const keepPlace = () => reserve(scroller.scrollTop);

export const forgetPlace = () => reserve(0);

function reserve(top) {
  reservedTop = top;
  byId("views").style.minHeight = `calc(100% + ${top}px)`;
}

const overhang = () => watched.getBoundingClientRect().bottom + MARGIN - scroller.getBoundingClientRect().bottom;

function catchUp() {
  drawnHeight = watched.offsetHeight;
  if (!following || overhang() <= 0) return;
  if (card.held) following = false;
  else scroller.scrollTop += overhang();
  lastTop = scroller.scrollTop;
}

const resizes = new ResizeObserver(catchUp);
resizes.observe(scroller);

// Text may have grown between a scroll and its event, so the end that counts is the one that was drawn.
scroller.addEventListener("scroll", () => {
  const atEnd = overhang() - (watched.offsetHeight - drawnHeight) < SLACK;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
  if (lastTop < reservedTop) reserve(lastTop);
});
