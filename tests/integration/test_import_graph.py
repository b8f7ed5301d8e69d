from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycle():
    """import-linter's layers order the packages. This also covers modules of one package, and lazy imports."""
    graph = grimp.build_graph("crispseg", exclude_type_checking_imports=True, cache_dir=None)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(dependencies).static_order()) == graph.modules
