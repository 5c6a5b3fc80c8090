"""report.html: one page that works offline."""

from __future__ import annotations

import jinja2

from trtamp.plan import Plan
from trtamp.reporting.manifest import Manifest
from trtamp.reporting.summary import error_text, summary_rows, verdict


def render_report(manifest: Manifest, plan: Plan | None) -> str:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("trtamp.reporting", "."), autoescape=True, trim_blocks=True)
    return pages.get_template("report.html.jinja").render(
        manifest=manifest, plan=plan, verdict=verdict(manifest), rows=summary_rows(manifest)[1:], error_text=error_text
    )
