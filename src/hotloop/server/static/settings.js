// The form with the system message and the sampling settings.
import { byId, element, update } from "./dom.js";

const form = byId("settings");
const whole = (low, high) => (value) => Number.isInteger(value) && value >= low && value <= high;

// These are text fields, because a number field reports text that it cannot read as empty.
const NUMBERS = [
  { name: "temperature", label: "Temperature", initial: "0.5", rule: "a number from 0 to 100", fits: (value) => value >= 0 && value <= 100 },
  { name: "top_p", label: "Top p", rule: "above 0 and at most 1", fits: (value) => value > 0 && value <= 1 },
  { name: "top_k", label: "Top k", rule: "a whole number, or 0 for no limit", fits: whole(-1, 2 ** 31 - 1) },
  { name: "repetition_penalty", label: "Repetition penalty", rule: "a number from 0.01 to 100", fits: (value) => value >= 0.01 && value <= 100 },
  { name: "max_tokens", label: "Max tokens", placeholder: "no limit", rule: "a whole number above 0", fits: whole(1, Number.MAX_SAFE_INTEGER) },
  { name: "seed", label: "Seed", placeholder: "random", rule: "a whole number of up to 15 digits", fits: whole(1 - 1e15, 1e15 - 1) },
];

const textOf = (settings, { name, initial = "" }) => String(settings[name] ?? initial);

// Many phones offer only a comma as the decimal mark. "1,000" could mean two things, so it is no number.
function numberOf(text) {
  const readable = /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i.test(text) && !/[1-9]\d*,\d{3}$/.test(text);
  return readable ? Number(text.replace(",", ".")) : NaN;
}

const given = (settings) =>
  NUMBERS.map((field) => [field, textOf(settings, field).trim()])
    .filter(([, text]) => text)
    .map(([field, text]) => [field, numberOf(text)]);

export const faultsOf = (settings) =>
  given(settings)
    .filter(([field, value]) => !field.fits(value))
    .map(([{ name, label, rule }]) => ({ input: form.elements[name], text: `${label} must be ${rule}.` }));

export const samplingOf = (settings) => Object.fromEntries(given(settings).map(([{ name }, value]) => [name, value]));

export function showSettings(settings) {
  const faults = faultsOf(settings);
  for (const field of [{ name: "system" }, ...NUMBERS]) {
    const input = form.elements[field.name];
    update(input, { value: textOf(settings, field), ariaInvalid: String(faults.some((fault) => fault.input === input)) });
  }
  update(byId("settings-fault"), { textContent: faults.map(({ text }) => text).join(" ") });
}

export function onSettingChanged(listener) {
  form.oninput = ({ target }) => listener(target.name, target.value);
}

for (const { name, label, placeholder = "model's" } of NUMBERS) {
  const input = element("input", { name, placeholder, inputMode: "decimal", autocomplete: "off" });
  input.setAttribute("aria-describedby", "settings-fault");
  byId("settings-fault").before(element("label", {}, label, input));
}
form.onsubmit = (event) => event.preventDefault();
