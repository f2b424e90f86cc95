// For every script in the repository. Paths start at its root, where `cargo xtask` runs ESLint.
'use strict';

const js = require('@eslint/js');
const globals = require('globals');

module.exports = [
  js.configs.recommended,
  {
    files: ['tests/interop/with_*.js', 'tests/interop/eslint.config.js'],
    languageOptions: { sourceType: 'commonjs', globals: globals.node },
  },
  {
    files: ['examples/live-match/page/*.js', 'crates/braid-http/src/console/assets/*.js'],
    languageOptions: { ecmaVersion: 2019, globals: globals.browser },
  },
  {
    files: ['tests/interop/chromium_attempts.js'],
    languageOptions: { sourceType: 'script', globals: globals.browser },
  },
];
