export default [
  {
    languageOptions: { sourceType: 'commonjs' },
    rules: { eqeqeq: 'error', 'no-unused-vars': 'error', 'no-unreachable': 'error', 'no-var': 'error', 'prefer-const': 'error' },
  },
];
