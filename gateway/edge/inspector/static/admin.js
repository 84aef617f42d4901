// What an admin does in the usage view: issue, rotate and revoke keys, and cancel requests.

import { act } from "./api.js";
import { afterTyping, byId, errorBox, make, smallButton } from "./dom.js";
import { utc, whole } from "./format.js";
import { pane, table } from "./panes.js";

const KEY_COLUMNS = ["Key", "Team", "Expires", "Tokens a month", "Secrets", "Actions"];
const REQUEST_COLUMNS = ["Request", "Key", "Team", "User", "Model", "Began", "Actions"];
const MOST_KEYS = 200; // the newest
const outcome = byId("outcome");
let onChange;

export function startAdmin(refresh) {
  onChange = refresh;
  byId("key-filter").oninput = afterTyping(refresh);
  const form = byId("issue");
  form.onsubmit = async (event) => {
    event.preventDefault();
    const { name, team, tokens_per_month: budget, expires_at: expiry } = form.elements;
    const terms = {
      name: name.value.trim(),
      team: team.value.trim() || undefined,
      tokens_per_month: budget.value ? budget.valueAsNumber : undefined,
      expires_at: expiry.value ? expiry.valueAsNumber / 1000 : undefined,
    };
    if (await attempt("The key was not issued:", "POST", "admin/keys", terms)) form.reset();
  };
}

export async function adminPanes(ask, hasDatabase) {
  const [keys, requests] = await Promise.all([ask("admin/keys"), ask("admin/requests")]);
  const sought = byId("key-filter").value.trim().toLowerCase();
  const found = keys.data.filter(({ name, team }) => `${name} ${team ?? ""}`.toLowerCase().includes(sought));
  const newest = found.toSorted((one, other) => (other.created_at ?? 0) - (one.created_at ?? 0)).slice(0, MOST_KEYS);
  const shown = newest.length < found.length ? `the newest ${MOST_KEYS} of ${whole(found.length)}` : "";
  const scope = hasDatabase ? "on every gateway" : "in the process that answered";
  return [
    pane("Keys", shown, table("All keys", KEY_COLUMNS, newest.map(keyRow))),
    pane("Running requests", scope, table("Running requests", REQUEST_COLUMNS, requests.data.map(requestRow))),
  ];
}

function keyRow({ name, team, admin, source, expires_at: expiry, tokens_per_month: budget, secrets }) {
  const path = `admin/keys/${encodeURIComponent(name)}`;
  const rotate = () =>
    confirm(`Give ${name} a new secret? The old one goes on working for a day.`) &&
    attempt("The key was not rotated:", "POST", `${path}/rotate`, {});
  const revoke = () =>
    confirm(`Revoke ${name}? Its running requests end.`) && attempt("The key was not revoked:", "DELETE", path);
  // A label names its key, or a refresh could keep another row's button, with that row's handler.
  const buttons = [
    smallButton("Rotate", rotate, { ariaLabel: `Rotate ${name}` }),
    smallButton("Revoke", revoke, { ariaLabel: `Revoke ${name}` }),
  ];
  return [
    admin ? `${name} (admin)` : name,
    team ?? "–",
    expiry ? utc(expiry) : "–",
    budget ? whole(budget) : "–",
    secrets.length || 1,
    source === "config" ? "in the config file" : make("span", {}, ...buttons),
  ];
}

function requestRow({ id, request_id: requestId, key, team, user, model, started_at: began }) {
  const cancel = () => attempt("The request was not cancelled:", "DELETE", `admin/requests/${id}`);
  const button = smallButton("Cancel", cancel, { value: id, ariaLabel: `Cancel ${requestId}` });
  return [requestId, key, team ?? "–", user ?? "–", model, utc(began), button];
}

/** Shows the error, or the secret that the reply has. Says whether it went well. */
async function attempt(failure, method, path, body) {
  const reply = await act(method, path, body).catch((error) => error);
  const hasFailed = reply instanceof Error;
  outcome.replaceChildren(...(hasFailed ? [errorBox(failure, reply.message)] : reply.key ? [secretBox(reply)] : []));
  outcome.firstChild?.scrollIntoView({ block: "nearest" });
  onChange();
  return !hasFailed;
}

function secretBox({ name, key }) {
  const field = make("input", { value: key, readOnly: true, onfocus: () => field.select() });
  const label = make("label", {}, `The secret of ${name}, which is shown only now`, field);
  const done = make("button", { onclick: () => outcome.replaceChildren() }, "Done");
  return make("div.secret", {}, label, done);
}
