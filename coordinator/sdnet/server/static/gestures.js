// Long presses and sideways swipes. Scrolling and pinching stay with the browser, which cancels the pointer for them.

const LONG_PRESS_MS = 450;
const STILL_PIXELS = 10;
const SWIPE_PIXELS = 48;

// `pressed` gets the element within `area` that matches `selector`.
export function whenLongPressed(area, selector, pressed) {
  let down = null;
  let timer = null;
  let fired = false;
  const cancel = () => clearTimeout(timer);
  area.addEventListener("pointerdown", (event) => {
    cancel();
    down = event;
    fired = false;
    const element = event.target.closest(selector);
    if (event.pointerType === "mouse" || !event.isPrimary || !element) return;
    timer = setTimeout(() => {
      fired = true;
      pressed(element);
    }, LONG_PRESS_MS);
  });
  area.addEventListener("pointermove", ({ clientX, clientY }) => {
    if (down && Math.hypot(clientX - down.clientX, clientY - down.clientY) > STILL_PIXELS) cancel();
  });
  area.addEventListener("pointerup", cancel);
  area.addEventListener("pointercancel", cancel);
  area.addEventListener("contextmenu", (event) => down?.pointerType === "touch" && event.preventDefault());
  // Lifting the finger may still click. A key's click has a `detail` of 0.
  area.addEventListener("click", (event) => fired && event.detail && event.stopPropagation(), true);
}

// `swiped` gets 1 for a swipe to the left, and -1 for one to the right. `area` has the distance so far as --swipe.
export function whenSwiped(area, swiped) {
  const isZoomed = () => visualViewport.scale > 1.01; // then one finger pans
  let down = null;
  const end = () => {
    down = null;
    area.style.removeProperty("--swipe");
  };
  visualViewport.addEventListener("resize", () => area.classList.toggle("zoomed", isZoomed()));
  area.addEventListener("pointerdown", (event) => {
    end();
    if (event.pointerType !== "mouse" && event.isPrimary && !isZoomed()) down = event;
  });
  area.addEventListener("pointermove", ({ clientX }) => down && area.style.setProperty("--swipe", `${clientX - down.clientX}px`));
  area.addEventListener("pointercancel", end);
  area.addEventListener("pointerup", ({ clientX, clientY }) => {
    if (!down) return;
    const across = clientX - down.clientX;
    const isSwipe = Math.abs(across) > Math.max(SWIPE_PIXELS, Math.abs(clientY - down.clientY));
    end();
    if (isSwipe) swiped(-Math.sign(across));
  });
}
