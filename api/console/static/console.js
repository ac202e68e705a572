"use strict";

// Before the first paint, so that a chosen theme never flashes the other.
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

const clicks = {
  "[data-opens]": ({ nextElementSibling: dialog }) => {
    dialog.showModal();
    formChanged(dialog.querySelector("form"), 0);
  },
  "[data-closes]": (button) => button.closest("dialog").close(),
  "[data-menu]": () => showMenu(!root.classList.contains("menu-open")),
  "[data-theme-switch]": () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    root.dataset.theme = localStorage.theme = wanted === system ? "" : wanted;
  },
  "[data-copy]": async (button) => {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.classList.add("copied");
    setTimeout(() => button.classList.remove("copied"), 1200);
  },
};

function showMenu(open) {
  root.classList.toggle("menu-open", open);
  document.querySelector("[data-menu]")?.setAttribute("aria-expanded", open);
  if (open) document.querySelector(".side nav a").focus();
}

document.addEventListener("click", ({ target }) => {
  for (const [selector, act] of Object.entries(clicks)) {
    const button = target.closest(selector);
    if (button) return act(button);
  }
  if (!target.closest(".side")) showMenu(false);
  // A row opens its link, unless somebody is selecting its text.
  if (!target.closest("a, button, dialog") && !getSelection().toString()) {
    target.closest("tr")?.querySelector("a.whole")?.click();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") showMenu(false);
  if (event.target.closest("input, textarea, select, dialog") || event.ctrlKey || event.metaKey) return;
  const row = event.target.closest("tbody tr");
  const next = {
    "/": document.getElementById("search"),
    ArrowDown: row?.nextElementSibling?.querySelector("a, button"),
    ArrowUp: row?.previousElementSibling?.querySelector("a, button"),
  }[event.key];
  if (next) {
    event.preventDefault();
    next.focus();
    next.select?.();
  }
});

// A form is sent from here, so that a refusal shows beside what was typed.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.hasAttribute("aria-busy")) return event.preventDefault();
  const { plain } = form.dataset;
  if (plain === "file") return form.closest("dialog").close();
  if (plain === "page") return form.setAttribute("aria-busy", "true");
  if (form.method !== "post") return;
  event.preventDefault();
  send(form);
});

addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

document.addEventListener("input", ({ target }) => {
  if (target.form && target.name !== "why") formChanged(target.form, 300);
});

// An action can be confirmed only under the preview of the form as it now is.
function formChanged(form, delay) {
  for (const group of form.querySelectorAll("[data-only-if]")) {
    const { onlyIf, is } = group.dataset;
    group.hidden = group.disabled = !is.split(" ").includes(form.elements[onlyIf].value);
  }
  const preview = form.querySelector(".preview");
  if (!preview) return;
  const confirm = form.querySelector("[data-confirms]");
  confirm.disabled = true;
  form.querySelector(".refusal").hidden = true;
  clearTimeout(form.previewTimer);
  const isComplete = !form.querySelector(":is(input, select):not([name=why]):invalid");
  if (!isComplete) preview.textContent = "Fill in the form to see what will happen.";
  else if (!preview.children.length) preview.textContent = "Working out what will happen…";
  preview.setAttribute("aria-busy", isComplete);
  const timer = (form.previewTimer = setTimeout(async () => {
    if (!isComplete) return;
    const answer = await fetchPreview(form);
    if (form.previewTimer !== timer) return;
    preview.setAttribute("aria-busy", false);
    if (answer.html) {
      preview.innerHTML = answer.html;
      form.elements.previewed.value = answer.fingerprint;
      confirm.textContent = answer.waits ? "Ask for approval" : confirm.dataset.confirms;
      confirm.disabled = false;
    } else {
      const textContent = answer.refusal || answer.error || answer.detail;
      preview.replaceChildren(Object.assign(document.createElement("p"), { className: "objection", textContent }));
    }
  }, delay));
}

async function fetchPreview(form) {
  const fields = new FormData(form);
  fields.delete("why");
  fields.set("preview", "1");
  const chooser = form.querySelector("[data-preview-bytes]");
  if (chooser && chooser.files[0].size > chooser.dataset.previewBytes) fields.delete(chooser.name);
  const body = chooser ? fields : new URLSearchParams(fields);
  try {
    const headers = { Accept: "application/json" };
    return await (await fetch(form.getAttribute("action"), { method: "POST", headers, body })).json();
  } catch {
    return { error: "The service did not answer. Nothing was done. Go back and try again." };
  }
}

function send(form) {
  const refusal = form.querySelector(".refusal");
  const progress = form.querySelector("progress");
  const chooser = form.querySelector("[data-most-bytes]");
  const refuse = (message) => {
    form.removeAttribute("aria-busy");
    if (progress) progress.hidden = true;
    refusal.hidden = false;
    refusal.textContent = message;
    refusal.scrollIntoView({ block: "nearest" });
  };
  if (chooser && chooser.files[0].size > chooser.dataset.mostBytes) {
    return refuse("The file is too large. Export a shorter stretch of time.");
  }
  form.setAttribute("aria-busy", "true");
  refusal.hidden = true;

  const request = new XMLHttpRequest();
  request.open("POST", form.getAttribute("action"));
  request.setRequestHeader("Accept", "application/json");
  request.responseType = "blob";
  if (progress) {
    request.upload.onprogress = ({ loaded, total }) =>
      Object.assign(progress, { hidden: false, max: total, value: loaded });
  }
  request.onerror = () => refuse("There was no answer. Send it again: it is done only once.");
  request.onload = async () => {
    const file = /filename="(.+)"/.exec(request.getResponseHeader("Content-Disposition"));
    if (file) return save(request.response, file[1]);
    const isJson = request.response.type.includes("json");
    const answer = isJson ? JSON.parse(await request.response.text()) : {};
    if (answer.goto) return location.assign(answer.goto);
    if (answer.nonce) form.elements.nonce.value = answer.nonce;
    if (request.status === 409 && !chooser) formChanged(form, 0);
    refuse(answer.error || answer.detail || `The service answered ${request.status}.`);
  };
  const fields = new FormData(form);
  request.send(form.enctype === "multipart/form-data" ? fields : new URLSearchParams(fields));
}

function save(blob, name) {
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name }).click();
  setTimeout(() => location.reload(), 500);
}

// A page with `data-refresh` draws itself anew, but never under somebody's hands.
async function refresh() {
  const main = document.querySelector("main[data-refresh]");
  if (!main) return;
  await new Promise((resolve) => setTimeout(resolve, main.dataset.refresh * 1000));
  const isInUse = () => main.querySelector("dialog[open]") || getSelection().toString();
  try {
    if (document.hidden || isInUse()) return;
    const response = await fetch(location.href, {
      headers: { "X-Refresh": "1" },
      signal: AbortSignal.timeout(15000),
    });
    if (response.redirected) return location.reload();
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (isInUse()) return;
    const focus = [...main.querySelectorAll("a, button")].indexOf(document.activeElement);
    const fresh = page.querySelector("main");
    main.replaceWith(fresh);
    fresh.querySelectorAll("a, button")[focus]?.focus({ preventScroll: true });
  } catch {
    main.classList.add("stale");
  } finally {
    refresh();
  }
}

addEventListener("DOMContentLoaded", refresh);
