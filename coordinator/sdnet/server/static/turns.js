// Puts asynchronous work in order.

// Returns a function that runs `task`, never twice at once. All the calls made during one run share the next.
export function coalesced(task) {
  let running = Promise.resolve();
  let next = null;
  const start = () => {
    next = null;
    running = task();
    return running;
  };
  return () => (next ??= running.then(start, start));
}

// Returns a function that runs tasks in order, so that each of some quick key presses acts on what the last one left.
// If one fails, those that were waiting are dropped, since they were meant for what it would have led to.
export function inTurns(failed) {
  let last = Promise.resolve();
  let failures = 0;
  return (task) => {
    const before = failures;
    last = last
      .then(() => failures === before && task())
      .catch((error) => {
        failures += 1;
        failed(error);
      });
  };
}
