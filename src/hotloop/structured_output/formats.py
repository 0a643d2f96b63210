"""Gives a regex for each string `format` of JSON Schema and of Pydantic.

Each regex matches only what both the validators and Pydantic accept, and so leaves out some rare spellings.
"""

from hotloop.structured_output.schema import CALENDAR_FORMATS

_HEX, _ALNUM = "[0-9a-fA-F]", "[a-zA-Z0-9]"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def _ipv4_network(bits: int) -> str:
    """Returns the networks with a prefix of this length, whose host bits are all 0."""
    whole, rest = divmod(bits, 8)
    partial = [f"({'|'.join(map(str, range(0, 256, 256 >> rest)))})"] if rest else []
    return r"\.".join([*[_BYTE] * whole, *partial, *"0000"][:4]) + f"/{bits}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|" + "|".join(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8)) + ")"
_IPV4_INTERFACE, _IPV6_INTERFACE = f"{_IPV4}(/(3[0-2]|[12]?[0-9]))?", f"{_IPV6}(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join([f"{_IPV6}/128", *(f"{_groups(n)}::/{16 * n}" for n in range(8))])
# A label has at most 41 characters, and never two hyphens in a row, which would mark it as Punycode.
_LABEL = f"{_ALNUM}{{1,20}}(-{_ALNUM}{{1,6}}){{0,3}}|{_ALNUM}{{1,12}}(-{_ALNUM}{{1,13}}){{1,2}}"
_HOST = rf"(({_LABEL})\.){{0,4}}[a-zA-Z](-?{_ALNUM}){{0,30}}"
_WORD = "[a-zA-Z0-9_%+'-]"
_EMAIL = rf"{_WORD}{{1,20}}(\.{_WORD}{{1,20}}){{0,2}}@(({_LABEL})\.){{1,3}}[a-zA-Z]{{2,12}}"
_PATH_CHARACTER = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|%{_HEX}{{2}})"
_PATH = f"(/{_PATH_CHARACTER}*)*"
_QUERY = rf"(\?({_PATH_CHARACTER}|[/?])*)?(#({_PATH_CHARACTER}|[/?])*)?"
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}))?"
_AUTHORITY = f"([a-zA-Z0-9._~-]+(:[a-zA-Z0-9._~-]+)?@)?({_HOST}|{_IPV4}){_PORT}"
_SCHEME = "([a-eg-z][a-z0-9+.-]{0,30}|f[a-hj-z][a-z0-9+.-]{0,29})"  # A file's URL may have no port or user.
_URI = f"({_SCHEME}://{_AUTHORITY}{_PATH}|file:///{_PATH_CHARACTER}+{_PATH}"
_URI += f"|(urn|mailto|tel|data|doi|geo|tag):{_PATH_CHARACTER}+{_PATH}){_QUERY}"
_REFERENCE = f"{_URI}|(/?[a-zA-Z0-9._~-]+{_PATH}|/)?{_QUERY}"
_POINTER = "(/([^~/]|~[01])*)*"
_CLOCK = "T({0}H({0}M({0}S)?)?|{0}M({0}S)?|{0}S)".format("[0-9]{1,5}")
_DURATION = "P(({0}Y({0}M({0}D)?)?|{0}M({0}D)?|{0}D)({1})?|{1}|{0}W)".format("[0-9]{1,5}", _CLOCK)
_BASE64 = "({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?"
_ATOM = r"([a-zA-Z0-9 _@:/,=.-]|\\[dwsDWS.+*?()/-]|\[\^?(a-z|A-Z|0-9|\\[dws]|[a-zA-Z0-9_.@ ])+-?\])"
_REPEAT = r"([*+?]|\{[0-9]{1,2},?\}|\{[01],[1-9][0-9]?\})?"
_SEQUENCE = rf"({_ATOM}{_REPEAT}|\(({_ATOM}{_REPEAT}|\|)+\){_REPEAT})*"

# Pydantic's HttpUrl differs from its other URLs only by this `maxLength`, which is the limit of old browsers.
WEB_URL_LENGTH, WEB_URL = 2083, f"https?://{_AUTHORITY}{_PATH}{_QUERY}"

FORMATS = CALENDAR_FORMATS | {
    "duration": _DURATION,
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    **dict.fromkeys(["hostname", "idn-hostname"], _HOST),
    **dict.fromkeys(["email", "idn-email"], _EMAIL),
    "name-email": f"[a-zA-Z]{{1,20}}( [a-zA-Z]{{1,20}}){{0,3}} <{_EMAIL}>|{_EMAIL}",
    **dict.fromkeys(["uri", "iri", "multi-host-uri"], _URI),
    **dict.fromkeys(["uri-reference", "iri-reference"], _REFERENCE),
    "uri-template": r"([a-zA-Z0-9._~:/?#@!$&()*+,;=-]|\{[+#./;?&]?[a-zA-Z][a-zA-Z0-9_]*\})*",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9]{{1,3}})(#|{_POINTER})",
    "regex": rf"\^?{_SEQUENCE}\$?(\|\^?{_SEQUENCE}\$?)*",
    **dict.fromkeys(["base64", "byte"], _BASE64.format("[a-zA-Z0-9+/]")),
    "base64url": _BASE64.format("[a-zA-Z0-9_-]"),
    "fraction": r"-?[0-9]{1,18}(/[1-9][0-9]{0,17}|\.[0-9]{1,18})?",
}
COMMON_FORMATS = *CALENDAR_FORMATS, "uuid", "ipv4", "email"  # that every grammar knows by name


def format_regex(name: str | None) -> str | None:
    """Returns the regex for a whole string of a format, or None if the format limits nothing, as `path` does."""
    if name == "zoneinfo" and name not in FORMATS:
        from zoneinfo import available_timezones  # It reads hundreds of files.

        zones = sorted(available_timezones() - {"localtime", "Factory"} | {"UTC"})
        FORMATS[name] = "|".join(zone.replace("+", r"\+") for zone in zones)
    return FORMATS.get(name or "")
