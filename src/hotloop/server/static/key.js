// The dialog that asks for the API key.
import { adviceFor } from "./advice.js";
import { useKey } from "./api.js";
import { byId } from "./dom.js";

const [dialog, field, fault] = ["unlock", "key", "key-fault"].map(byId);
const WRONG = "The server did not accept that key. Enter the one that it was started with, in --api-key or HOTLOOP_API_KEY.";

export function askForKey() {
  if (dialog.open) return;
  field.value = fault.textContent = "";
  dialog.showModal();
}

export function onKeyAccepted(listener) {
  byId("key-form").onsubmit = async (event) => {
    event.preventDefault();
    fault.textContent = "";
    try {
      await useKey(field.value.trim());
    } catch (failure) {
      fault.textContent = failure.kind === "key" ? WRONG : adviceFor(failure);
      field.select();
      return;
    }
    field.value = "";
    dialog.close();
    listener();
  };
}

byId("key-later").onclick = () => dialog.close();
