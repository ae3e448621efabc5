// The server's messages are those of the command line. This puts them in the page's words.

const FLAGS = {
  "init-img": "a start picture",
  mask: "a mask",
  "ref-image": "reference pictures",
  "ip-adapter-image": "IP-Adapter pictures",
  "clip-vision": "its image encoder",
  "control-net": "ControlNet",
  "control-image": "a control picture",
  "control-strength": "a ControlNet's Weight",
  "control-start": "a ControlNet's From",
  "control-end": "Until",
  canny: "Edge thresholds",
  lora: "LoRA",
  vary: "the grid",
  hires: "Hires fix",
  "hires-width": "the width of Hires fix",
  "hires-height": "the height of Hires fix",
  "upscale-model": "Upscaler",
  "upscale-scale": "the scale",
  "cfg-scale": "Guidance",
  "sampling-method": "Sampler",
  scheduler: "Schedule",
  "batch-count": "Pictures",
  subseed: "Variation seed",
  "subseed-strength": "Variation strength",
  "only-masked": "“Only the masked area”",
  "no-only-masked": "“The whole picture”",
  "only-masked-padding": "Margin",
  "mask-blur": "Soft edge",
  "ip-adapter": "IP-Adapter",
  "ip-adapter-strength": "Influence",
  "hires-scale": "Hires fix",
  "hires-denoising-strength": "Redraw",
  "hires-upscaler": "“Enlarge first with”",
  tiled: "“Redraw in tiles”",
  "tile-overlap": "Overlap",
  "models-dir": "this server's models folder",
  "lora-model-dir": "the LoRA folder",
  "wildcards-dir": "the wildcards folder",
  "embd-dir": "the embeddings folder",
  "max-request": "the server's limit",
  vae: "VAE",
  llm: "Text encoder",
  "llm-vision": "Vision tower",
  rng: "Noise source",
};
// The page has no field for these, so only whoever starts the server can change them.
const SERVERS_OWN = /^(?:type|place|split|no-failover|worker|port|taesd|clip-[lg]|diffusion-model|conv-direct|flash-attn|cache-size)$/;
const SHORT = { W: "width", H: "height", m: "model", i: "init-img", r: "ref-image", b: "batch-count", s: "seed" };

// Advice that only someone at a terminal can follow.
const ADVICE = [
  [/; give it as --init-img FILE/, ""],
  [/; give the folder that holds it as --lora-model-dir/, ", but the server's models folder has no LoRA folder"],
  [/; paint in white what should (?:be repainted|change)/, "; paint over what should change"],
  [/the mask is black all over the picture/, "the mask is empty"],
  [/; inpaint at the size you want, with -W and -H/, "; switch one of them off"],
  [/; '?sdnet farm'? draws more/, ""],
  [/, or run 'pip install [\w-]+'/, ""],
  [/; (?:give it with -|put it in the folder given).*/, "; it is in the wrong one of the server's folders"],
  [/; see --wildcards-dir/, " on the server"],
  [/--vary prompt=A,B/, "a grid that compares Prompt"],
  [/; for random ones give .*/, ""],
  [/so --from will need them given again/, "so “Use settings” cannot bring them back"],
  [/ was too large to hold its (--[\w-]+); give it again/, " was too large to keep $1 with its settings"],
  [/^busy: /, "the server is busy: "],
];
const TERMS = [
  [/\binit image\b/g, "start picture"],
  [/\bcontrol image\b/g, "control picture"],
  [/\b(?:(the|an?|one) )?(?:UNet|unet)\b(?!=)/g, (_, article = "the") => `${article} denoiser`],
  [/--vary ([a-z-]+)(?= (?:has|takes) |:)/g, "the grid's --$1"],
  [/--vary names ([a-z-]+)/g, "--vary names --$1"],
];
// A flag's name may bring an article of its own.
const ARTICLES = [[/\b(an?|each|its) (?:a|the) /g, "$1 "]];

// What the user typed comes back in quotes, and is left as it is.
const QUOTED = /((?<!\w)'[^']*'(?!\w)|"[^"]*"|“[^”]*”)/;
const FLAG = /(?<![\w-])(?:--([a-z][\w-]*)|-([WHmirbs])\b)(?: (?:FILE|FOLDER|PIXELS|NAME|N|X)\b)?/g;

const upper = (word) => word[0].toUpperCase() + word.slice(1);
const capitalised = (text) => text.replace(/^(?!sdnet)[a-z]+(?=[ :,])/, upper);
const replaced = (text, pairs) => pairs.reduce((result, [old, better]) => result.replace(old, better), text);

export const flagName = (flag) => FLAGS[flag] ?? upper(flag.replaceAll("-", " "));

// Gives the text, and the flags that it named.
export function reworded(message) {
  const flags = [];
  const named = (written, long, short) => {
    flags.push(long?.replaceAll("_", "-") ?? SHORT[short]);
    return SERVERS_OWN.test(flags.at(-1)) ? `the server's ${written}` : flagName(flags.at(-1));
  };
  const [, field, rest] = message.match(/^(?:--([\w-]+): )?(.*)$/s); // "--flag: " only says where it belongs
  if (field) flags.push(field);
  if (rest.startsWith("--vary ")) flags.push("vary");
  const parts = replaced(rest, ADVICE)
    .split(QUOTED)
    .map((part, index) => (index % 2 ? part : replaced(part, [...TERMS, [FLAG, named], ...ARTICLES])));
  return { text: parts.join(""), flags };
}

// The same, as a sentence.
export function translate(message) {
  const { text: words, flags } = reworded(message);
  const text = capitalised(words);
  return { text: /[.?!…]$/.test(text) ? text : `${text}.`, flags };
}
