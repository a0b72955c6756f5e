dataset:
  description: Made-up figures of the electricity that four countries generate.

tables:
  electricity:
    variables:
      generation__gwh: {title: Generation, unit: gigawatt-hours, short_unit: GWh}
      per_person:
        title: Generation per person
        unit: kilowatt-hours
        short_unit: kWh
        display: {numDecimalPlaces: 0}
