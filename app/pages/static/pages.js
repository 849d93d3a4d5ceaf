// Buttons that call the API, ticks that outlast a page, and pages that keep themselves current.

import { call, notice, ROOT, tell, UNREACHABLE } from "./api.js";
import "./forms.js";

const REFRESH_MILLISECONDS = 1500;

document.addEventListener("click", ({ target }) => {
  const { method, path, question, then } = target.dataset;
  if (!method || (question && !confirm(question))) return;
  call(method, path).then(
    () => {
      pick([...picked()].filter((id) => method !== "DELETE" || !path.endsWith(id)));
      then ? location.assign(ROOT + then) : location.reload();
    },
    (error) => (tell(error.message), notice.focus()),
  );
});

const picked = () => new Set(JSON.parse(sessionStorage.getItem("picked")));

function pick(ids) {
  sessionStorage.setItem("picked", JSON.stringify([...ids]));
  const [ticks, count] = [picked(), document.querySelector("#picked output")];
  for (const box of document.querySelectorAll("#picks [name=job]")) box.checked = ticks.has(box.value);
  if (count) count.value = ticks.size ? `${ticks.size} ticked, on all pages` : "";
}

const picks = document.querySelector("#picks");
picks?.addEventListener("change", ({ target }) => {
  const ticks = picked();
  target.checked ? ticks.add(target.value) : ticks.delete(target.value);
  pick(ticks);
});
picks?.addEventListener("reset", () => pick([]));
picks?.addEventListener("formdata", ({ formData }) => {
  formData.delete("job");
  for (const id of picked()) formData.append("job", id);
});

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

// Change only what differs, so that focus, open details, forms and loaded plots all stay.
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.data === fresh.data || (old.data = fresh.data));
  if (old.hasAttribute("data-kept")) return void (old.hidden = fresh.hidden);
  for (const { name } of [...old.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  // What has an id keeps its node when others come or go, so that focus never lands on another row's button.
  const idsIn = (parent) => new Set([...parent.children].map((child) => child.id));
  const [oldIds, freshIds] = [idsIn(old), idsIn(fresh)];
  for (const child of [...old.children]) if (child.id && !freshIds.has(child.id)) child.remove();
  const olds = [...old.childNodes];
  for (const child of [...fresh.childNodes]) {
    if (!olds.length || (child.id && !oldIds.has(child.id))) old.insertBefore(child, olds[0] ?? null);
    else morph(olds.shift(), child);
  }
  olds.forEach((child) => child.remove());
}

async function refresh() {
  const response = await fetch(location.href);
  if (response.redirected || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(UNREACHABLE);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  showLocalTimes(fresh);
  morph(document.querySelector("main"), fresh);
  pick(picked());
  if (notice.textContent === UNREACHABLE) tell("");
}

showLocalTimes(document);
pick(picked());
while (document.querySelector("[data-live]")) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  if (!document.hidden) await refresh().catch(() => tell(UNREACHABLE));
}
