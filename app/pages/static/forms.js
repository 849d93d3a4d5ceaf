// What each form sends. Options are tried before any file is uploaded, and no file is uploaded twice.

import { call, notice, ROOT, tell } from "./api.js";

const API = `${ROOT}/v1`;
const NO_CHECKPOINT = "0".repeat(64);
const MODEL_FILES = /\.(pt2?|pth|jit|ts)$/i;
const uploaded = new WeakMap();

const lines = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

function pair(line) {
  const [, key, value] = line.match(/^(.+?)\s*=\s*(.*)$/) ?? [];
  if (!key) throw new Error(`Labels: write “${line}” as a name, an equals sign and a value.`);
  return [key, value];
}

function requestOf(form) {
  const request = {};
  for (const input of form.querySelectorAll("[name]:not([data-for][hidden] *, [type=checkbox]:not(:checked))")) {
    const [name, value] = [input.name, input.value.trim()];
    if (!value) continue;
    if (name === "measures") (request.measures ??= []).push(value);
    else if (name === "classes") request.classes = lines(value);
    else if (name === "labels") request.labels = Object.fromEntries(lines(value).map(pair));
    else if (name.endsWith("dataset")) [request[name], request[name.replace("dataset", "split")]] = value.split("/");
    else if (!name.includes(".")) request[name] = value;
    else {
      const path = name.split(".");
      const owner = path.slice(0, -1).reduce((outer, key) => (outer[key] ??= {}), request);
      owner[path.at(-1)] = Number.isNaN(Number(value)) ? value : Number(value);
    }
  }
  return request;
}

const uploadOf = (option) => ({ id: option.value, name: option.dataset.name });

// Files, and earlier uploads.
function chosen(form, name) {
  const group = form.querySelector(`[data-models="${name}"]`);
  if (group.closest("[hidden]")) return [];
  const files = [...group.querySelectorAll("[type=file]")].flatMap((input) =>
    [...input.files].filter((file) => !input.webkitdirectory || MODEL_FILES.test(file.name)),
  );
  return [...files, ...[...group.querySelectorAll("option:checked")].filter(({ value }) => value).map(uploadOf)];
}

function required(form, name) {
  const models = chosen(form, name);
  if (!models.length) throw new Error("Choose a checkpoint.");
  return models;
}

// Only a request whose options are sound gets as far as the checkpoint that nobody has.
async function tried(method, path, request) {
  await call(method, path, { ...request, checkpoint: NO_CHECKPOINT }).catch((error) => {
    if (error.problem?.code !== "unknown_checkpoint") throw error;
  });
}

async function idOf(model, form) {
  if (model.id) return model.id;
  form.querySelector("output").value = model.name;
  const path = `${API}/checkpoints?name=${encodeURIComponent(model.name.slice(-200))}`;
  if (!uploaded.has(model)) uploaded.set(model, (await call("POST", path, model, form.querySelector("progress"))).id);
  return uploaded.get(model);
}

async function runsOf(models, form) {
  const runs = [];
  for (const model of models) runs.push({ checkpoint: await idOf(model, form), name: model.name.slice(-200) });
  return runs;
}

async function entryOf(model, form) {
  const path = model.webkitRelativePath || model.name;
  if (/\.json$/i.test(path)) {
    const saved = await model.text().then(JSON.parse).catch(() => null);
    const test = saved?.result ?? saved; // a job's JSON holds its result
    if (!test?.robust_loss) throw new Error(`${path} holds no measurement.`);
    return { path, test: { ...test, per_example: undefined, pictures: undefined }, robust_losses: test.per_example?.robust_loss };
  }
  try {
    return { path, checkpoint: await idOf(model, form) };
  } catch (error) {
    if (![413, 422].includes(error.problem?.status)) throw error;
    return { path, error: error.problem }; // it fails alone, and the study lists it
  }
}

// Each returns the page to open.
const SENDERS = {
  async "new-job"(form, request) {
    const [[model], path] = [required(form, "checkpoint"), `${API}/${request.direction ? "landscapes" : "jobs"}`];
    await tried("POST", path, request);
    const job = await call("POST", path, { ...request, checkpoint: await idOf(model, form) });
    return `/jobs/${job.id}${job.repeated ? "?repeated=true" : ""}`;
  },

  async "new-check"(form, request) {
    const models = [required(form, "checkpoint")[0], ...chosen(form, "runs")];
    await tried("POST", `${API}/checks`, request);
    const [{ checkpoint, name }, ...runs] = await runsOf(models, form);
    const sides = { checkpoint, checkpoint_name: request.checkpoint_name ?? name, baseline: request.baseline ?? runs };
    return `/checks/${(await call("POST", `${API}/checks`, { ...request, ...sides })).id}`;
  },

  async "new-study"(form, { labels, open, entry, ...request }) {
    const models = open ? chosen(form, "checkpoints") : required(form, "checkpoints");
    const areResults = models.length && models.every((model) => /\.json$/i.test(model.name));
    const asked = { ...(areResults ? { name: request.name } : request), open: true };
    const id = form.dataset.study || (await call("POST", `${API}/studies`, asked)).id;
    try {
      for (const model of models) {
        await call("POST", `${API}/studies/${id}/checkpoints`, { ...(await entryOf(model, form)), labels, name: entry });
      }
    } catch (error) {
      if (!form.dataset.study) await call("DELETE", `${API}/studies/${id}`);
      throw error;
    }
    if (!open && !form.dataset.study) await call("POST", `${API}/studies/${id}/close`);
    return `/studies/${id}`;
  },

  async "set-baseline"(form, { name, ...request }) {
    const [models, path] = [required(form, "runs"), `/baselines/${encodeURIComponent(name)}`];
    await tried("PUT", API + path, request);
    await call("PUT", API + path, { ...request, checkpoint: await runsOf(models, form) });
    return path;
  },

  async "new-checkpoints"(form) {
    await runsOf(form.querySelector("[type=file]").files, form);
    return "/checkpoints";
  },

  async "new-dataset"(form, query) {
    const [file] = form.querySelector("[type=file]").files;
    await call("POST", `${API}/datasets?${new URLSearchParams(query)}`, file, form.querySelector("progress"));
    return "/datasets";
  },
};

// Options that do not apply are neither shown nor sent.
function showWhatApplies(form) {
  const { direction, baseline } = form.elements;
  const applies = { measure: !direction?.value, landscape: !!direction?.value, unnamed: !baseline?.value };
  for (const part of form.querySelectorAll("[data-for]")) part.hidden = !applies[part.dataset.for];
}

for (const [id, send] of Object.entries(SENDERS)) {
  const form = document.getElementById(id);
  if (!form) continue;
  showWhatApplies(form);
  addEventListener("pageshow", () => showWhatApplies(form));
  form.addEventListener("change", ({ target }) => {
    showWhatApplies(form);
    const rivals = target.closest("[data-models]")?.querySelectorAll(":is(input, select):not([multiple])") ?? [];
    for (const rival of rivals) if (rival !== target && !target.multiple && !rival.webkitdirectory && target.value) rival.value = "";
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const [button, bar] = [form.querySelector("button.primary"), form.querySelector("progress")];
    if (button.ariaDisabled === "true") return;
    [button.ariaDisabled, bar.hidden] = ["true", false];
    tell("");
    try {
      location.assign(ROOT + (await send(form, requestOf(form))));
    } catch (error) {
      tell(error.message);
      notice.focus();
    }
    [button.ariaDisabled, bar.hidden, form.querySelector("output").value] = ["false", true, ""];
  });
}
