// Project each canvas's cloud with one shared camera. A browser allows too few WebGL contexts.
const CAMERA_DISTANCE = 4;
const RADIANS_PER_PIXEL = 0.01;
const camera = { yaw: 0.6, pitch: 0.4 };
const pointsByCanvas = new Map();
let frameRequest;

function drawCloud(points, canvas) {
  const context = canvas.getContext("2d");
  const { yaw, pitch } = camera;
  const rotated = points.map(([x, y, z]) => {
    const depth = z * Math.cos(yaw) - x * Math.sin(yaw);
    return [x * Math.cos(yaw) + z * Math.sin(yaw), y * Math.cos(pitch) - depth * Math.sin(pitch), y * Math.sin(pitch) + depth * Math.cos(pitch)];
  });
  const center = canvas.width / 2;
  const radius = Math.max(1.5, 50 / Math.sqrt(points.length + 100));
  context.clearRect(0, 0, canvas.width, canvas.height);
  for (const [x, y, z] of rotated.sort((a, b) => a[2] - b[2])) {
    const scale = CAMERA_DISTANCE / (CAMERA_DISTANCE - z);
    context.fillStyle = `hsl(${Math.round(195 - 25 * z)} 75% 46%)`;
    context.beginPath();
    context.arc(center * (1 + 0.9 * scale * x), center * (1 - 0.9 * scale * y), radius * scale, 0, 2 * Math.PI);
    context.fill();
  }
}

function rotateCamera({ target, pointerId, movementX, movementY }) {
  if (!target.hasPointerCapture(pointerId)) return;
  camera.yaw += RADIANS_PER_PIXEL * movementX;
  camera.pitch = Math.max(-Math.PI / 2, Math.min(Math.PI / 2, camera.pitch + RADIANS_PER_PIXEL * movementY));
  cancelAnimationFrame(frameRequest);
  frameRequest = requestAnimationFrame(() => pointsByCanvas.forEach(drawCloud));
}

async function loadCloud(canvas) {
  Object.assign(canvas.style, { display: "block", width: "100%", cursor: "grab", touchAction: "pan-y" });
  const caption = canvas.nextElementSibling;
  const response = await fetch(canvas.dataset.src);
  if (!response.ok) return caption.append(" · not available");
  const points = await response.json();
  pointsByCanvas.set(canvas, points);
  drawCloud(points, canvas);
  caption.append(` · ${points.length.toLocaleString("en")} points`);
  canvas.addEventListener("pointerdown", (event) => canvas.setPointerCapture(event.pointerId));
  canvas.addEventListener("pointermove", rotateCamera);
}

document.querySelectorAll("canvas[data-src]").forEach(loadCloud);
