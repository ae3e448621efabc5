// Converts the form's repairs to their flags, and back. The flags of the second one end in -2.

import { withDecimalPoints } from "./numbers.js";

const SUFFIXES = ["", "-2"];
const FLAGS = { model: "ad-model", prompt: "ad-prompt", negative: "ad-negative-prompt" };
const ARGUMENTS = "extra-ad-args";
// These keys of --extra-ad-args have fields. The others stay as text, in `other`.
const KEYS = ["denoising_strength", "confidence", "mask_k_largest", "steps", "inpaint_padding", "mask_blur"];

export const FACES = "yunet";

export function flagsOfRepairs(repairs) {
  const flags = {};
  repairs.forEach((repair, index) => {
    const settings = KEYS.filter((key) => repair[key]).map((key) => `${key}=${repair[key]}`);
    if (repair.other?.trim()) settings.push(withDecimalPoints(repair.other.trim()));
    if (settings.length) flags[ARGUMENTS + SUFFIXES[index]] = settings.join(",");
    for (const [key, flag] of Object.entries(FLAGS)) if (repair[key]) flags[flag + SUFFIXES[index]] = repair[key];
  });
  return flags;
}

// Removes the flags that it reads from `options`.
export function takeRepairs(options) {
  const take = (flag) => {
    const value = options[flag] ?? "";
    delete options[flag];
    return value;
  };
  // Where a picture is only repaired, its strength is the repairs' default, and the form has no other field for it.
  const strength = options.mode === "adetailer" ? String(take("strength")) : "";
  return SUFFIXES.filter((suffix) => options[FLAGS.model + suffix]).map((suffix) => {
    const texts = Object.entries(FLAGS).map(([key, flag]) => [key, take(flag + suffix)]);
    const settings = take(ARGUMENTS + suffix).split(",").filter(Boolean).map((each) => each.trim().split("="));
    const others = settings.filter(([key]) => !KEYS.includes(key)).map((setting) => setting.join("="));
    const fields = Object.fromEntries([...texts, ...settings.filter(([key]) => KEYS.includes(key))]);
    return { denoising_strength: strength, ...fields, other: others.join(",") };
  });
}
