from minicpm_edge.documents.formats import FORMATS

hiddenimports = sorted({each.module for each in FORMATS})
