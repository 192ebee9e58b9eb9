"""Users' tables: from cells as people save them to rows of numbers, and predictions back out.

Every cell is read as it stands, and the columns are typed in one shared pass. Readers that guess types by
themselves misread about a third of real files without a word.
"""
