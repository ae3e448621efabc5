// Sends jobs to the server, each only once.

import { Silence, ask } from "./server.js";

const RANDOM_SEEDS = 2 ** 32 - 1000; // other tools take no larger seed, and a batch counts up

const randomSeed = () => String(Math.floor(Math.random() * RANDOM_SEEDS));
const varies = (job) => Number(job["subseed-strength"]) > 0 || job.vary?.some((axis) => axis.startsWith("subseed-"));

export const ownJobs = new Set(); // which the stage prefers to other people's
let unanswered = null;
let onQueued = () => {};

export const whenQueued = (listener) => (onQueued = listener);

// Gives the server's notes. A request that got no answer may have arrived, so it is repeated under the same id.
export async function queue(jobs) {
  const text = JSON.stringify(jobs);
  if (unanswered?.text !== text) {
    const random = { seed: randomSeed(), subseed: randomSeed() };
    const seeded = (job) => ({ seed: random.seed, ...(varies(job) && { subseed: random.subseed }), ...job });
    unanswered = { text, body: { id: `${Date.now()}-${randomSeed()}`, jobs: jobs.map(seeded) } };
  }
  const { ids, notes } = await ask("page/jobs", "POST", unanswered.body).catch((error) => {
    if (!(error instanceof Silence)) unanswered = null;
    throw error;
  });
  unanswered = null;
  for (const id of ids) ownJobs.add(id);
  onQueued();
  return notes;
}
