"""Lists the public API from rustdoc's pages, or checks that it includes an earlier list.

cargo-semver-checks cannot do this for `ashloom`, whose items are re-exported from other crates: it sees only the crate
that an item is defined in. rustdoc's pages show such items in place, with their signatures.
"""

import argparse
import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Fields, variants, methods and implemented traits; and what follows a page's declaration.
MEMBER = re.compile(r'<h[34] class="code-header">(.*?)</h[34]>|<span id="structfield\..*?<code>(.*?)</code>', re.DOTALL)
DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
# A trait gives each of its implementations all its methods, so those are left out.
METHODS_OF_TRAITS = re.compile(r'id="(trait-implementations|synthetic-implementations|foreign-impls|implementors)"')


def text_of(markup: str) -> str:
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div"))).split())
    return text.replace("( ", "(").replace(", )", ")").removesuffix(",")


def items_of(page: Path) -> Iterator[str]:
    source = page.read_text().split('id="blanket-implementations"')[0]
    declaration = DECLARATION.search(source)
    if not declaration:
        return
    declared = text_of(declaration[1])
    yield declared.split(" {")[0]
    if "prelude" in page.parts:
        return
    if page.name.startswith("trait."):
        # A new method without a default would break every implementation.
        yield "requires: " + " ".join(re.findall(r'id="tymethod\.(\w+)"', source))
    if page.name.startswith(("struct.", "enum.")) and "non_exhaustive" not in declared and "private" not in declared:
        # So would a new field or variant of a type that can be built or matched whole.
        yield "consists of: " + " ".join(re.findall(r'id="(?:structfield|variant)\.(\w+)"', source))

    start_of_traits = METHODS_OF_TRAITS.search(source)
    for member in MEMBER.finditer(source):
        signature = text_of(member[1] or member[2])
        is_of_a_trait = start_of_traits is not None and member.start() > start_of_traits.start()
        # Whether a type may cross a `catch_unwind`, and traits that stable Rust cannot name, are no promise.
        is_promised = not re.search(r"UnwindSafe|Freeze|UnsafeUnpin|StructuralPartialEq| !\w+ for ", signature)
        if is_promised and (signature.startswith("impl") == is_of_a_trait):
            yield signature


def as_callers_see_it(line: str) -> str:
    """Leaves out what no caller can depend on: the form of private fields, and the mark of an unused argument."""
    return re.sub(r"\b_(\w+): ", r"\1: ", line.removesuffix("(/* private fields */);"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", type=Path, help="rustdoc's folder for the crate")
    parser.add_argument("--includes", type=Path, help="the list that this printed for a release")
    args = parser.parse_args()

    pages = sorted(args.docs.rglob("*.html"))
    api = {f"{page.relative_to(args.docs).with_suffix('')}: {item}" for page in pages for item in items_of(page)}
    if not args.includes:
        print("\n".join(sorted(api)))
        return 0
    offered = set(map(as_callers_see_it, api))
    lost = [line for line in args.includes.read_text().splitlines() if as_callers_see_it(line) not in offered]
    for line in lost:
        print(f"error: gone or changed since the release: {line}", file=sys.stderr)
    return int(bool(lost))


if __name__ == "__main__":
    sys.exit(main())
