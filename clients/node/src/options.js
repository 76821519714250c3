// Checks the options of a call, which JavaScript would let pass in silence.

/**
 * Throws unless they are an object with names in camelCase and, if `known` is given, among those.
 * @param {unknown} options @param {string[]} [known] @returns {void}
 */
export function checkOptions(options, known) {
  if (typeof options !== "object" || options === null || options instanceof AbortSignal) {
    throw new TypeError(`the options must be an object, such as { timeout: 1000 }`);
  }
  for (const name of Object.keys(options)) {
    const camel = name.replaceAll(/_(.?)/g, (_, letter) => letter.toUpperCase());
    if (known && !known.includes(camel)) {
      throw new TypeError(`there is no option ${name}, only: ${known.join(", ")}`);
    }
    if (camel !== name) throw new TypeError(`there is no option ${name}; write ${camel}`);
  }
}
