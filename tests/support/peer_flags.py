"""Reads the flags of `vllm serve` and `llama-server` from their source trees, without running either."""

import ast
import re
from typing import NamedTuple


class SourceFlag(NamedTuple):
    names: tuple
    arity: str  # in the notation of hotloop.compat.rules
    negations: tuple = ()
    variable: str = ""


def llama_server_flags(source):
    for block in (source / "common/arg.cpp").read_text().split("add_opt(common_arg(")[1:]:
        code = re.sub(r"^\s*//.*", "", block, flags=re.MULTILINE)
        names, negations = re.match(r"\s*\{(.*?)\}\s*,\s*(?:\{(.*?)\})?", code, re.DOTALL).groups("")
        tail = " ".join(re.findall(r"\.set_\w+\([^)]*\)", code))
        examples = re.search(r"set_examples\(\{(.*?)\}", tail, re.DOTALL)
        if "set_preset_only" in tail or re.search(r"set_excludes\(\{[^}]*SERVER", tail):
            continue
        if examples and not re.search("SERVER|COMMON", examples[1]):
            continue
        parameters = re.search(r"\]\(common_params &(.*?)\)", code)[1].split(",")[1:]
        arity = " ".join("X" for parameter in parameters if "bool" not in parameter)
        variable = "".join(re.findall(r'set_env\("(LLAMA_ARG_\w+)"', tail))
        yield SourceFlag(_quoted(names), arity, _quoted(negations), variable)


def _quoted(text):
    return tuple(re.findall(r'"(.*?)"', text))


def _classes(*paths):
    return {
        node.name: node for path in paths for node in ast.parse(path.read_text()).body if type(node) is ast.ClassDef
    }


def _fields(definition):
    return {node.target.id: node.annotation for node in definition.body if isinstance(node, ast.AnnAssign)}


def _arity(annotation):
    """Follows the rules by which vLLM makes a flag of a dataclass's field."""
    text = re.sub(r"^SkipValidation\[(.*)\]$", r"\1", ast.unparse(annotation))
    kinds = {kind.strip() for kind in re.sub(r"\[.*\]", "", text).split("|")}
    if kinds == {"bool", "str", "None"}:
        return "[X]"
    return "" if "bool" in kinds else "X..." if kinds & {"list", "set", "tuple"} else "X"


def vllm_flags(source):
    engine, server = source / "vllm/engine/arg_utils.py", source / "vllm/entrypoints/common/cli_args.py"
    classes = _classes(server, *(source / "vllm/config").glob("*.py"))
    for path in engine, server:
        text = path.read_text()
        owners = dict(re.findall(r"(\w+) = get_kwargs\((\w+)\)$", text, re.MULTILINE))
        for node in ast.walk(ast.parse(text)):
            if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument"):
                continue
            names = tuple(each.value for each in node.args if isinstance(each, ast.Constant))
            if not names or not names[0].startswith("-"):
                continue
            field = re.search(r"\*\*(\w+)\['(\w+)'\]", call := ast.unparse(node))
            annotation = field and field[1] in owners and _fields(classes[owners[field[1]]]).get(field[2])
            yield SourceFlag(names, _arity(annotation) if annotation else "" if "action=" in call else "X")
    single = set(re.findall(r'del frontend_kwargs\["(\w+)"\]\["nargs"\]', server.read_text()))
    for name, annotation in (_fields(classes["BaseFrontendArgs"]) | _fields(classes["FrontendArgs"])).items():
        yield SourceFlag(("--" + name.replace("_", "-"),), "X" if name in single else _arity(annotation))


def vllm_keywords(source):
    """Returns the names of the keywords of vLLM's `LLM` and `EngineArgs`."""
    classes = _classes(source / "vllm/engine/arg_utils.py", source / "vllm/entrypoints/llm.py")
    constructor = next(node for node in classes["LLM"].body if getattr(node, "name", "") == "__init__")
    keywords = {argument.arg for argument in constructor.args.kwonlyargs}
    return keywords | _fields(classes["EngineArgs"]).keys() | _fields(classes["AsyncEngineArgs"]).keys()
