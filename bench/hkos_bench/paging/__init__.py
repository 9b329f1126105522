"""`hkos bench paging`: the real pager on a synthetic trace, and trimming on recorded runs."""
