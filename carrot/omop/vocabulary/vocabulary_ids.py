"""The ids of Athena's vocabularies, and how a config's spelling of one is matched."""

from collections.abc import Collection

# A download has only the vocabularies that were selected, so a missing one of these is not a typing error.
WELL_KNOWN_VOCABULARY_IDS = (
    *("ABMS", "AMT", "APC", "ATC", "BDPM", "CAP", "CCAM", "CDISC", "CIEL", "CIM10", "CMS Place of Service", "CPT4"),
    *("CVX", "Cancer Modifier", "Currency", "DPD", "DRG", "EDI", "Ethnicity", "GCN_SEQNO", "GGR", "GPI", "Gemscript"),
    *("Gender", "HCPCS", "HES Specialty", "HPO", "HemOnc", "ICD10", "ICD10CM", "ICD10CN", "ICD10GM", "ICD10PCS"),
    *("ICD9CM", "ICD9Proc", "ICD9ProcCN", "ICDO3", "JMDC", "KCD7", "KDC", "LOINC", "MDC", "MeSH", "MedDRA"),
    *("Medicare Specialty", "Multum", "NAACCR", "NCIt", "NDC", "NDFRT", "NHS Ethnic Category", "NHS Place of Service"),
    *("NUCC", "Nebraska Lexicon", "OMOP Extension", "OMOP Genomic", "OPCS4", "OPS", "OXMIS", "OncoTree", "PPI"),
    *("Race", "Read", "Revenue Code", "RxNorm", "RxNorm Extension", "SNOMED", "SNOMED Veterinary", "SOPT", "SPL"),
    *("UB04 Point of Origin", "UB04 Pt dis status", "UB04 Typ bill", "UCUM", "UK Biobank", "VANDF", "Visit", "dm+d"),
)


def find_vocabulary_id(name: str, vocabulary_ids: Collection[str]) -> str | None:
    """Return the one of `vocabulary_ids` that equals `name`, or else the first that equals it ignoring case."""
    if name in vocabulary_ids:
        return name
    folded_name = name.strip().casefold()
    return next((candidate for candidate in vocabulary_ids if candidate.casefold() == folded_name), None)
