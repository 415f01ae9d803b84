"""`python -m tests.released.record_names COMMIT` lists the public names of a release.

Each line is a module, or `module:name`, or `module:Class.member`. A callable has its parameters.
"""

import ast
import subprocess
import sys

PACKAGES = ("thinkserve", "deployments", "cluster", "cpu_platform", "scheduler_plugin", "ubatch")


def git(*words):
    return subprocess.check_output(["git", *words], text=True)


def parameters(function, is_method):
    names = [arg.arg for arg in function.args.posonlyargs + function.args.args]
    is_static = any(getattr(each, "id", "") == "staticmethod" for each in function.decorator_list)
    names = names[is_method and not is_static :]
    if keywords := [arg.arg for arg in function.args.kwonlyargs]:
        names += ["*", *keywords]
    return f"({','.join(names)})"


def definitions(body, in_class=False):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            yield node.name + ("" if is_property else parameters(node, in_class))
        elif isinstance(node, ast.ClassDef) and not in_class:
            yield node.name
            members = filter(is_public, definitions(node.body, in_class=True))
            yield from (f"{node.name}.{member}" for member in members)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                names = getattr(target, "elts", [target])
                yield from (name.id for name in names if isinstance(name, ast.Name))


def is_public(name):
    return not name.startswith("_") or name.startswith("__init__")


def names_in(commit):
    for path in git("ls-tree", "-r", "--name-only", commit, *PACKAGES).split():
        if path.endswith(".py") and not path.endswith("__main__.py"):
            module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            yield module
            body = ast.parse(git("show", f"{commit}:{path}")).body
            yield from (f"{module}:{name}" for name in definitions(body) if is_public(name))


if __name__ == "__main__":
    print("\n".join(dict.fromkeys(names_in(sys.argv[1]))))
