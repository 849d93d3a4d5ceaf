// Uploads, buttons that post, and pages that keep themselves current. Everything else is plain HTML.

const REFRESH_MILLISECONDS = 1500;
const UNREACHABLE = "The server does not answer.";
const ROOT = document.documentElement.dataset.root;
const notice = document.querySelector("#notice");

function tell(message) {
  notice.textContent = message;
  notice.hidden = !message;
}

// XMLHttpRequest, because fetch reports no progress of an upload.
function post(path, body, bar) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", path);
    request.responseType = "json";
    request.setRequestHeader("X-Flatness-Page", "1");
    if (bar) request.upload.onprogress = (event) => (bar.value = event.loaded / event.total);
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.onload = () =>
      request.status < 300 ? resolve(request.response) : reject(new Error(request.response?.detail ?? UNREACHABLE));
    request.send(body);
  });
}

function onSubmit(selector, send) {
  const form = document.querySelector(selector);
  form?.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [button, bar] = [form.querySelector("button"), form.querySelector("progress")];
    const filled = [...new FormData(form)].filter(([, value]) => (value instanceof File ? value.name : value.trim()));
    [button.disabled, bar.hidden] = [true, false];
    tell("");
    try {
      location.assign(ROOT + await send(Object.fromEntries(filled), bar));
    } catch (error) {
      tell(error.message);
      notice.scrollIntoView();
    }
    [button.disabled, bar.hidden] = [false, true];
  });
}

onSubmit("#new-job", async ({ file, kind = "", ...request }, bar) => {
  if (file) request.checkpoint = (await post(`${ROOT}/v1/checkpoints?name=${encodeURIComponent(file.name)}`, file, bar)).id;
  if (!request.checkpoint) throw new Error("Choose a checkpoint.");
  [request.dataset, request.split] = request.dataset.split("/");
  const [option, value] = kind.split(":");
  if (option) request[option] = value;
  if (request.direction) delete request.preset;
  const job = await post(`${ROOT}/v1/${request.direction ? "landscapes" : "jobs"}`, JSON.stringify(request));
  return `/jobs/${job.id}`;
});

onSubmit("#new-dataset", async ({ file, ...query }, bar) => {
  await post(`${ROOT}/v1/datasets?${new URLSearchParams(query)}`, file, bar);
  return "/datasets";
});

document.addEventListener("click", (event) => {
  const path = event.target.dataset.post;
  if (path) post(path).then(() => location.reload(), (error) => tell(error.message));
});

function showLocalTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

// Change only what differs, so that focus, ticks, open details and loaded plots all stay.
function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) return void (old.data === fresh.data || (old.data = fresh.data));
  for (const { name } of [...old.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  freshes.forEach((child, place) => (olds[place] ? morph(olds[place], child) : old.append(child)));
  olds.slice(freshes.length).forEach((child) => child.remove());
}

async function refresh() {
  const response = await fetch(location.href);
  if (response.redirected || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(UNREACHABLE);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  const ticked = [...document.querySelectorAll("input:checked")].map((input) => input.id);
  showLocalTimes(fresh);
  morph(document.querySelector("main"), fresh);
  for (const id of ticked) document.getElementById(id)?.setAttribute("checked", "");
  if (notice.textContent === UNREACHABLE) tell("");
}

showLocalTimes(document);
while (document.querySelector("[data-live]")) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
  if (!document.hidden) await refresh().catch(() => tell(UNREACHABLE));
}
