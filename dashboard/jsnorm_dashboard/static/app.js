// The entry point of every page. Each module registers handlers for its data-* attributes.
import "./controls.js";
import "./actions.js";
import "./upload.js";
