import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: [".tools/", "target/"] },
  js.configs.recommended,
  { languageOptions: { globals: globals.node } },
];
