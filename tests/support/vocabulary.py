"""A small vocabulary in Athena's file format. Its concepts are synthetic, except for a few real ids."""

from carrot.omop import cdm

CONCEPTS = {
    0: ("No matching concept", "Metadata", "Undefined", ""),
    8507: ("Male", "Gender", "Gender", "S"),
    8532: ("Female", "Gender", "Gender", "S"),
    32817: ("EHR", "Type Concept", "Type Concept", "S"),
    756265: ("CDM 5.4", "Metadata", "CDM", "S"),
    11: ('"Quoted" start', "Condition", "Clinical Finding", "S"),
    12: ("NA", "Condition", "Clinical Finding", "S"),
    13: ('An old code, 5" long', "Condition", "ICD10 code", ""),
    21: ("First ingredient", "Drug", "Ingredient", "S"),
    22: ("Second ingredient", "Drug", "Ingredient", "S"),
    31: ("Tablet of the first", "Drug", "Clinical Drug", "S"),
    32: ("Tablet of both", "Drug", "Clinical Drug", "S"),
    33: ("", "Drug", "Clinical Drug", "S"),
    40: ("A class of drugs", "Drug", "ATC 4th", "C"),
}
ANCESTORS = [(21, 21), (21, 31), (21, 32), (22, 32), (40, 31), (31, 31)]


def write_athena_file(project, name, header, rows):
    """Write the tab-separated file `athena/<name>.csv`. `header` is the column names, separated by spaces."""
    lines = [header.split(), *rows]
    project.write(f"athena/{name}.csv", "".join("\t".join(map(str, row)) + "\n" for row in lines))


def write_concepts(project, name, concepts):
    """Write `concepts`, which are pairs of an id and its attributes, to the file `name`."""
    write_athena_file(
        project,
        name,
        "concept_id concept_name domain_id vocabulary_id concept_class_id standard_concept "
        "concept_code valid_start_date valid_end_date invalid_reason",
        [
            (
                concept_id,
                concept_name,
                domain,
                "None",
                concept_class,
                standard,
                f"0{concept_id}",
                19700101,
                20991231,
                "",
            )
            for concept_id, (concept_name, domain, concept_class, standard) in concepts
        ],
    )


def write_vocabulary(project, concepts=CONCEPTS, ancestors=ANCESTORS, version="v5.0 01-JAN-26"):
    """Write the CONCEPT, CONCEPT_ANCESTOR and VOCABULARY files into `athena/`."""
    write_concepts(project, "CONCEPT", concepts.items())
    write_athena_file(
        project,
        "CONCEPT_ANCESTOR",
        "ancestor_concept_id descendant_concept_id min_levels_of_separation max_levels_of_separation",
        [(*pair, 1, 1) for pair in ancestors],
    )
    write_athena_file(
        project,
        "VOCABULARY",
        "vocabulary_id vocabulary_name vocabulary_reference vocabulary_version vocabulary_concept_id",
        [("Made up", "Made up", "", "1", 0), ("None", "Standard vocabularies", "", version, 0)],
    )


class AthenaWriter:
    """Collects concepts and relationships, and writes them as Athena does.

    athena = AthenaWriter()
    diabetes = athena.add_standard("SNOMED", "44054006", "Condition", concept_id=201826)
    athena.add_code("ICD10CM", "E11.9", maps_to=[diabetes])
    athena.write(project.directory / "athena")
    """

    FIRST_GENERATED_ID = 1_000_001

    def __init__(self):
        self.concepts, self.relationships, self.ancestors = [], [], []

    def add_code(
        self,
        vocabulary_id,
        code,
        domain="Condition",
        *,
        maps_to=(),
        values=(),
        concept_id=None,
        concept_class="Test",
        standard="",
        start="19700101",
        end="20991231",
        invalid_reason="",
    ):
        """Add a concept that 'Maps to' the ids `maps_to` and 'Maps to value' `values`, and return its id."""
        if concept_id is None:
            concept_id = self.FIRST_GENERATED_ID + len(self.concepts)
        name = f"Concept {concept_id}"
        self.concepts.append(
            (concept_id, name, domain, vocabulary_id, concept_class, standard, code, start, end, invalid_reason)
        )
        for relationship_id, target_ids in (("Maps to", maps_to), ("Maps to value", values)):
            for target_id in target_ids:
                self.add_relationship(concept_id, relationship_id, target_id)
        return concept_id

    def add_standard(self, vocabulary_id, code, domain="Condition", **attributes):
        """Add a standard concept that maps to itself, and return its id. `attributes` are those of `add_code`."""
        concept_id = self.add_code(vocabulary_id, code, domain, standard="S", **attributes)
        self.add_relationship(concept_id, "Maps to", concept_id)
        return concept_id

    def add_defaults(self):
        """Add concept 0, and the concepts of `CONCEPTS` for gender, record type and CDM version."""
        for concept_id in (0, 8507, 8532, 32817, 756265):
            _, domain, concept_class, standard = CONCEPTS[concept_id]
            attributes = {"concept_id": concept_id, "concept_class": concept_class, "standard": standard}
            self.add_code("None", f"0{concept_id}", domain, **attributes)

    def add_relationship(self, source_id, relationship_id, target_id, invalid_reason=""):
        self.relationships.append((source_id, target_id, relationship_id, "19700101", "20991231", invalid_reason))

    def add_ancestor(self, ancestor_id, descendant_id):
        self.ancestors.append((ancestor_id, descendant_id, 1, 1))

    def write(self, directory, version="v5.0 01-JAN-26", empty_vocabulary_ids=()):
        """Write the files into `directory`, and return it. VOCABULARY.csv also lists `empty_vocabulary_ids`."""
        vocabulary_ids = dict.fromkeys(["None", *(concept[3] for concept in self.concepts), *empty_vocabulary_ids])
        tables = {
            "concept": self.concepts,
            "concept_relationship": self.relationships,
            "concept_ancestor": self.ancestors,
            "vocabulary": [(name, name, "", version, 0) for name in vocabulary_ids],
        }
        directory.mkdir(parents=True, exist_ok=True)
        for name, rows in tables.items():
            lines = ["\t".join(map(str, row)) + "\n" for row in [cdm.get_tables("5.4")[name].fields, *rows]]
            (directory / f"{name.upper()}.csv").write_text("".join(lines))
        return directory
