"""Each experiment takes a `Runner`, saves its figures, and returns its tables as Markdown."""

from . import active, drift, figures, orders, quality, streams, suite, uci

EXPERIMENTS = {
    "fig2": figures.cubic,
    "fig3": figures.moons,
    "fig4": figures.scarce_cubic,
    "fig5": figures.scarce_moons,
    "fig6": figures.sample_sets,
    "table1": uci.table_one,
    "exact": uci.exact_settings,
    "standard": uci.standard,
    "suite": suite.suite,
    "held_back": suite.held_back,
    "structures": uci.structures,
    "small_data": quality.small_data,
    "classes": quality.classes,
    "likelihoods": quality.likelihoods,
    "orders": orders.orders,
    "streams": streams.streams,
    "drift": drift.drift,
    "tables": streams.tables,
    "active": active.curves,
    "contexts": active.objectives,
}
