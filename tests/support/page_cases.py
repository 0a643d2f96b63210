"""What the chat page's tests try in both browsers."""

FILL_STORAGE = """() => {
  for (let size = 2 ** 22; size >= 1; size /= 2) {
    try { localStorage.other = (localStorage.other ?? "") + "x".repeat(size); } catch {}
  }
}"""

# Markdown must show these exactly as they are written.
LITERAL = [
    *("2*3*4", "2 * 3 * 4", "2 *3* 4", "x**2 + y**2", "(a+b)**2 - (a-b)**2", "\u03b1**2 + \u03b2**2", "2 ** 3 ** 4"),
    *(r"C:\Users\me\.ssh", r"\\server\share\_x\*", r"\(a\_1\) and \[b\]", r"^\d+\.\d*\$", r"\*not\* and \`so\`"),
    *("f(*args, **kwargs) and g(**more)", "*.py and test.*", "rm *draft*", "src/**/a and **/b/**", "char **a, **b;"),
    *("f(**kw); x**.5", "Use **kwargs and 2**-1", "Use **kwargs and x**.5 or y**-n", "f(**kw); x** 2"),
    *("__init__ and _private_ and a_b_c", "a[i](x)", "~/a~ and a~~b~~c", "&amp; &lt; <br> <!-- c -->", "$a*b$ $c*d$"),
    *(">>> 1 + 1\n2", ">= 5", "#include <a.h>", "#1", "# Add them\nx = 1", "______", "****", "a ` b", "`` a `"),
    *("|x| + |y|\n-|", "a | b | c\n--|--", "~~~ wavy ~~~", "Title\n===", "-5", "1984. A year", "1.5", "-", "a  b   c"),
    "    x = a *b* c\n    # comment\n\n    - `y`\n    > **z**",
    "def f(x):\n    if x:\n        return `x`\n\n    1. **y**",
    "*\n**\n***\n****\n\n*\n* *\n* * *",
    "\tfirst\n\t\t* second",
]
# These have markup, and only that may go.
CHANGED = {
    "**Note:** a **$5** b (**c**), \u662f**\u91cd\u70b9**\u3002": "Note: a $5 b (c), \u662f\u91cd\u70b9\u3002",
    "Pass **kwargs and 2**-1 to **AI**-based **tools**.": "Pass **kwargs and 2**-1 to AI-based tools.",
    "***both*** ~~old~~ ``a`b``": "*both* old a`b",
    "# a\u2028b #": "a\u2028b #",
    "```js title=a\n``` not the end\n```python\n```": "js title=a\n``` not the end\n```python",
    "  ```\n  a\nb\n  ```": "  a\nb",
    "| a | b |\n|---|--:|\n| `x|y` | \\| |\n| 1 | |2| |": "a\tb\nx|y\t\\|\n| 1 | |2| |",
    "Look![it](https://a.b)": "Look!it",
}
RENDER = """async (texts) => {
  const { renderMarkdown } = await import("./page/markdown.js");
  const holder = document.getElementById("column").appendChild(document.createElement("article"));
  return texts.map((text) => {
    renderMarkdown(text, holder);
    const markers = [...holder.querySelectorAll("li")].map((item) => getComputedStyle(item).listStyleType);
    return [holder.innerText, markers];
  });
}"""


def lines_of(text):
    return [line for line in text.split("\n") if line]


def check_rendering(evaluate):
    """`evaluate` calls a JavaScript function in the page, with one argument."""
    expected = {text: text for text in LITERAL} | CHANGED
    *shown, (_, markers) = evaluate(RENDER, [*expected, "3) a\n7) b\n\n+ 5\n- 6\n* 7\n* c"])
    for (text, _), wanted in zip(shown, expected.values(), strict=True):
        assert lines_of(text) == lines_of(wanted), f"{wanted!r} was shown as {text!r}"
    assert [marker.strip('" ') for marker in markers] == ["3)", "7)", "+", "-", "*", "•"], markers
