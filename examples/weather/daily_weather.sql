CREATE OR REPLACE TABLE daily_weather AS
SELECT
    countries.name AS country,
    readings.day,
    max(high) AS high,
    min(low) AS low,
    CAST(avg(rain) AS numeric(5, 1)) AS mean_rain,
    count(DISTINCT station) AS stations
FROM readings
LEFT JOIN countries ON countries.code = readings.country
GROUP BY countries.name, readings.day
ORDER BY country, day
